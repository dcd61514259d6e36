"""Locating model files, and reading the bundled calibration.

Downloading third-party models is the package's only use of the network.
"""

import json
import logging
import os
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import MappingProxyType

from blurguard.errors import SetupError
from blurguard.progress import FractionCallback, discard_progress, make_monotonic_reporter
from blurguard.utils.directories import get_cache_directory
from blurguard.utils.filesystem import hash_file

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # the client reads this on import, or reports usage

logger = logging.getLogger(__name__)

HUB_TIMEOUT_SECONDS = 3
RETRY_INTERVAL_SECONDS = 24 * 3600

CALIBRATION_FILE = "calibration.json"
CALIBRATION_FORMAT = 1

Coefficients = Mapping[str, float]  # "bias", and one weight per feature name


@dataclass(frozen=True)
class HubModel:
    """A third-party model file on the Hugging Face Hub, pinned by revision and SHA-256."""

    repository: str
    revision: str
    file: str
    sha256: str

    @property
    def download_instructions(self) -> str:
        return (
            f"download {self.file} from huggingface.co/{self.repository} into a folder, "
            "and name that folder with --models or BLURGUARD_MODELS"
        )


_located_paths: dict[tuple[HubModel, Path | None], Path | None] = {}


def locate_hub_model(
    model: HubModel,
    model_directory: Path | None,
    on_progress: FractionCallback = discard_progress,
    retry_failed: bool = True,
) -> Path | None:
    """Return the verified file of `model`, or None if it is unavailable.

    The lookup order is `model_directory`, the hub's cache, then a download, which reports to
    `on_progress`. A damaged file in the hub's cache counts as missing. Unless `retry_failed` is
    set, a failed download is not retried for a day.
    """
    if (model, model_directory) in _located_paths:
        return _located_paths[model, model_directory]
    if model_directory and not model_directory.is_dir():
        raise SetupError(f"the models folder {model_directory} does not exist")
    failure_marker = get_cache_directory() / f"{model.sha256}.refused"
    if model_directory and (model_directory / model.file).is_file():
        path: Path | None = _verify_model(model, model_directory / model.file)
    elif not retry_failed and _is_recent(failure_marker):
        _log_skipped_download(model)
        return None
    else:
        path = _fetch_from_hub(model, on_progress)
        with suppress(OSError):
            failure_marker.parent.mkdir(parents=True, exist_ok=True)
            failure_marker.unlink() if path else failure_marker.touch()
    if path:
        logger.info("using the model %s", path)
    return _located_paths.setdefault((model, model_directory), path)


def _verify_model(model: HubModel, path: Path) -> Path:
    if hash_file(path) != model.sha256:
        raise SetupError(f"{path} is damaged or another version: {model.download_instructions}")
    return path


@cache  # once per model, although every stage repeats the lookup
def _log_skipped_download(model: HubModel) -> None:
    logger.info("not downloading %s: an attempt failed within the last day", model.file)


def _is_recent(marker: Path) -> bool:
    return marker.exists() and time.time() - marker.stat().st_mtime < RETRY_INTERVAL_SECONDS


def _fetch_from_hub(model: HubModel, on_progress: FractionCallback) -> Path | None:
    import huggingface_hub as hub

    cached_path = hub.try_to_load_from_cache(model.repository, model.file, revision=model.revision)
    if isinstance(cached_path, str):
        try:
            return _verify_model(model, Path(cached_path))
        except (OSError, SetupError):
            logger.info("%s is damaged, so it counts as missing", cached_path)
    path = _download_model(model, on_progress, force=isinstance(cached_path, str))
    return _verify_model(model, path) if path else None


def _download_model(model: HubModel, on_progress: FractionCallback, force: bool) -> Path | None:
    """Return the downloaded file, or None on failure. An error from `on_progress` is raised."""
    import huggingface_hub as hub
    from tqdm import tqdm

    # The Xet client drives two bars, for bytes received and bytes written, and a retry rewinds one.
    report = make_monotonic_reporter(on_progress)
    callback_errors: list[BaseException] = []

    class ProgressAdapter(tqdm):
        """Forwards to `on_progress`. The hub client reports progress only through a tqdm bar."""

        def __init__(self, *_: object, total: int = 0, initial: int = 0, **__: object) -> None:
            super().__init__(total=total, initial=initial, disable=True)

        def update(self, n: float | None = 1) -> None:
            self.n += n or 0
            try:
                report(min(self.n / self.total, 1) if self.total else 0)
            except BaseException as error:
                callback_errors.append(error)  # the client may wrap or discard it
                raise

    hub.utils.logging.set_verbosity_error()
    location = model.repository, model.file
    path = None
    try:
        # The metadata request fails fast, whereas the download retries for 30 s when offline.
        url = hub.hf_hub_url(*location, revision=model.revision)
        hub.get_hf_file_metadata(url, token=False, timeout=HUB_TIMEOUT_SECONDS)
        logger.info("downloading %s from %s", model.file, model.repository)
        path = hub.hf_hub_download(
            *location,
            revision=model.revision,
            token=False,
            force_download=force,
            tqdm_class=ProgressAdapter,
        )
    except Exception as error:  # offline, refused or timed out: these have no common base class
        # Only the type is logged, because the message can hold a signed or proxy URL.
        logger.info("%s cannot be downloaded: %s", model.file, type(error).__name__)
    if callback_errors:
        raise callback_errors[0]
    return Path(path) if path else None


def locate_bundled_model(name: str, model_directory: Path | None) -> Path:
    """Return the file `name` in `model_directory` if it is there, or else the bundled one."""
    package = Path(__file__).parents[1]
    wheel_directory, checkout_directory = package / "models", package.parent / "models"
    for directory in (model_directory, wheel_directory, checkout_directory):
        if directory and (directory / name).is_file():
            return directory / name
    raise SetupError(f"{name} is missing: reinstall BlurGuard")


@dataclass(frozen=True)
class Calibration:
    """The coefficients of each fit. The field names are the file's keys."""

    # A track is a face, from its detector scores and size.
    face_probability: Coefficients
    # Two tracks show one person, from color histograms and DINOv2 face tokens.
    track_similarity: Coefficients
    # The same without tokens. `track_similarity["across_cut"]` applies to this fit too.
    track_similarity_color_only: Coefficients
    # An observation shows an enrolled person, from upper-body colors and color blobs.
    reference_match: Coefficients
    # A term added to the `reference_match` logit where DINOv2 tokens are available.
    reference_match_tokens: Coefficients


@cache
def load_calibration() -> Calibration:
    """Return the bundled calibration.

    The user's model directory is not searched, because thresholds in the code depend on the scale
    of these logits.
    """
    return read_calibration(locate_bundled_model(CALIBRATION_FILE, None))


def read_calibration(path: Path) -> Calibration:
    """Return the calibration stored at `path`, or raise `SetupError` if the file is invalid."""
    try:
        document = json.loads(path.read_bytes())
        if document["format"] != CALIBRATION_FORMAT:
            raise SetupError(
                f"{path} has format {document['format']!r}; expected {CALIBRATION_FORMAT}"
            )
        fits = {
            fit_name: MappingProxyType({name: float(value) for name, value in fit.items()})
            for fit_name, fit in document["fits"].items()
        }
        return Calibration(**fits)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise SetupError(f"{path} is not a valid calibration file: {error!r}") from error
