"""Progress events, and the callbacks that receive them."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

Stage = Literal["analyze", "survey", "render", "verify", "done"]
STAGE_LABELS: dict[Stage, str] = {
    "analyze": "finding faces",
    "survey": "trying removal",
    "render": "writing",
    "verify": "checking",
}


@dataclass(frozen=True)
class Progress:
    """A progress event: `fraction`, from 0 to 1, of `stage` is complete for the file `source`."""

    source: Path
    stage: Stage
    fraction: float


ProgressCallback = Callable[[Progress], None]
FractionCallback = Callable[[float], None]


def make_stage_reporter(
    callback: ProgressCallback | None, source: Path, stage: Stage
) -> FractionCallback:
    """Return a function that sends a fraction to `callback` as progress of `stage` for `source`.

    An exception from `callback` propagates, and so cancels the stage.
    """

    def report(fraction: float) -> None:
        if callback:
            callback(Progress(source, stage, min(max(fraction, 0.0), 1.0)))

    return report


def make_monotonic_reporter(report: FractionCallback) -> FractionCallback:
    """Return `report` wrapped so that the fraction never decreases, even with several producers."""
    max_fraction = 0.0

    def report_maximum(fraction: float) -> None:
        nonlocal max_fraction
        max_fraction = max(max_fraction, fraction)
        report(max_fraction)

    return report_maximum


def discard_progress(fraction: float) -> None:
    """Ignore `fraction`. This is the default `FractionCallback`."""
