"""The result of processing one file. The dataclass field names are the keys of `--json`."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from blurguard.plan.plan import Plan
from blurguard.plan.schema import Person, PersonReviewReason, Verdict
from blurguard.progress import Stage
from blurguard.utils.text import SecondsRange, format_time_ranges

REVIEW_REASON_TEXTS: dict[PersonReviewReason, str] = {
    "close keep": "stays visible, but may be a passer-by",
    "close hide": "is hidden, but may be a subject",
    "unfamiliar scene": "stays visible in a scene unlike those that BlurGuard learned from",
    "faint crowd": "is one of many faces that were barely found, so others may show: run `verify`",
}


@dataclass(frozen=True)
class UncertainPerson:
    """A person who is hidden but may be a subject."""

    person: int
    probability: float | None
    spans: list[SecondsRange]


@dataclass(frozen=True)
class CorrectedPerson:
    """A person whose verdict the user has set."""

    person: int
    verdict: Verdict


@dataclass
class VisiblePerson:
    """A person who is recognizable in the output."""

    person: int
    name: str | None
    probability: float | None
    spans: list[SecondsRange]
    doubt: PersonReviewReason | None
    thumbnail: bytes = field(default=b"", repr=False)  # a JPEG, set by `process` only

    @property
    def label(self) -> str:
        return self.name or f"person {self.person}"


@dataclass(frozen=True)
class ReviewReason:
    """Why the verdict on a person should be reviewed. `text` is a sentence for the user."""

    kind: PersonReviewReason
    person: int
    text: str


@dataclass
class Result:
    """The outcome for one source file."""

    source: Path
    status: Literal["done", "skipped", "failed"]
    output: Path | None = None
    plan: Path | None = None
    error: str | None = None
    kept: int = 0  # number of people
    hidden: int = 0  # number of people and regions
    uncertain: list[UncertainPerson] = field(default_factory=list)
    frames: int = 0
    copied_frames: int = 0  # stream-copied, not encoded
    dropped: list[str] = field(default_factory=list)  # streams and metadata left out
    notices: list[str] = field(default_factory=list)
    seconds: dict[str, float] = field(default_factory=dict)  # wall time by stage
    corrections: list[CorrectedPerson] = field(default_factory=list)
    visible: list[VisiblePerson] = field(default_factory=list)
    review_reasons: list[ReviewReason] = field(default_factory=list)
    contact_sheet: Path | None = None  # of the whole batch
    # From each withdrawn output's former path to its path in the data directory.
    withdrawn_to: dict[Path, Path] = field(default_factory=dict)

    @property
    def withdrawn(self) -> list[Path]:
        return list(self.withdrawn_to)

    @property
    def needs_review(self) -> bool:
        return bool(self.review_reasons)

    @property
    def ok(self) -> bool:
        return self.status != "failed"

    def as_json(self) -> dict[str, Any]:
        """Return the JSON-serializable form that `--json` prints, which has no thumbnails."""
        paths = {name: str(value) for name, value in vars(self).items() if isinstance(value, Path)}
        fields: dict[str, Any] = asdict(self) | paths | {"needs_review": self.needs_review}
        fields["withdrawn"] = [str(path) for path in self.withdrawn]
        fields["withdrawn_to"] = {str(old): str(new) for old, new in self.withdrawn_to.items()}
        for visible in fields["visible"]:
            del visible["thumbnail"]
        return fields


class StageTimer:
    """Accumulates the wall time of each stage, for `Result.seconds`."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}

    @contextmanager
    def measure(self, stage: Stage) -> Iterator[None]:
        """Add the duration of the block to `stage`."""
        start = time.perf_counter()
        yield
        self.seconds[stage] = round(self.seconds.get(stage, 0) + time.perf_counter() - start, 3)


def add_plan_summary(result: Result, plan: Plan) -> Result:
    """Return a copy of `result` with the counts, people, notices and review reasons of `plan`."""
    people = plan.people
    return replace(
        result,
        frames=plan.source.frames,
        hidden=sum(person.hidden for person in people),
        kept=sum(not person.hidden and person.kind != "clear" for person in people),
        uncertain=[
            UncertainPerson(person.id, person.probability, plan.spans(person))
            for person in people
            if person.uncertain and person.hidden
        ],
        corrections=[
            CorrectedPerson(person.id, person.verdict) for person in people if person.by == "user"
        ],
        notices=plan.notices + result.notices,
        visible=[
            VisiblePerson(
                person.id, person.name, person.probability, plan.spans(person), person.doubt
            )
            for person in list_visible_people(plan)
        ],
        review_reasons=list_review_reasons(plan),
    )


def list_visible_people(plan: Plan) -> list[Person]:
    """Return the people of `plan` whose faces stay visible."""
    return [person for person in plan.people if not person.hidden and person.kind == "face"]


def list_review_reasons(plan: Plan) -> list[ReviewReason]:
    """Return the review reasons of `plan`, those that may expose someone first."""
    reasons = []
    for person in sorted(plan.people, key=lambda person: person.hidden):
        if person.doubt:
            when = f" at {format_time_ranges(plan.spans(person))}" if plan.source.frames > 1 else ""
            text = f"person {person.id}{when} {REVIEW_REASON_TEXTS[person.doubt]}"
            reasons.append(ReviewReason(person.doubt, person.id, text))
    return reasons
