"""The correction store: one locked JSON file per source, keyed by the source's hash.

Every field name of the models here is a stored key.
"""

import json
import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

from filelock import FileLock
from pydantic import ValidationError

from blurguard.errors import OutputError, PlanError, describe_cause
from blurguard.plan.schema import Person, StrictModel, describe_validation_error
from blurguard.settings import Cover, Quality, Style
from blurguard.utils.directories import compute_key, get_data_directory
from blurguard.utils.filesystem import write_atomically

logger = logging.getLogger(__name__)


class Correction(StrictModel):
    """One user decision. It identifies a face by its tracks, so it outlives any analysis."""

    id: str
    at: int  # Unix time in nanoseconds
    person: Person | None = None  # as the user left it; a split records two corrections
    under: list[str] = []  # the forced-hide rules of the plan in which it was made
    removes: list[str] = []  # instead of `person`: the corrections of changed or deleted regions

    @property
    def is_hide(self) -> bool:
        return self.person is not None and self.person.hidden


class TrackedPlanFile(StrictModel):
    """The state of a plan file when it was last read or written."""

    digest: str  # SHA-256 of the file
    stamp: str  # key of the `Provenance` in the file
    # That provenance after the manual edits so far, because reading never rewrites the file.
    seals: dict[int, str] = {}
    corrections: dict[str, int] = {}


class SavedRenderSettings(StrictModel):
    """The fields of `Settings` with which a source was last rendered, or is to be rendered."""

    style: Style = "blur"
    cover: Cover = "head"
    sticker: str | None = None
    only_subjects: bool = False
    quality: Quality = "high"
    thorough: bool = False
    reencode: bool = False


class CorrectionStore(StrictModel):
    """Everything that the user has decided about one source."""

    format: Literal["blurguard-corrections"] = "blurguard-corrections"
    version: Literal[1] = 1
    corrections: list[Correction] = []  # oldest first
    files: dict[str, TrackedPlanFile] = {}  # by resolved path
    look: SavedRenderSettings | None = None

    def add(self, corrections: Iterable[Correction]) -> None:
        """Insert `corrections` in time order. An id that is already stored keeps its entry."""
        by_id = {correction.id: correction for correction in (*corrections, *self.corrections)}
        self.corrections = sorted(by_id.values(), key=lambda correction: correction.at)


def get_store_path(sha256: str) -> Path:
    """Return the path of the store of the source with hash `sha256`."""
    return get_data_directory() / "corrections" / f"{compute_key(sha256)}.json"


def read_store(sha256: str) -> CorrectionStore:
    """Return the store of the source with hash `sha256`, or an empty one. It takes no lock."""
    path = get_store_path(sha256)
    if not path.exists():
        return CorrectionStore()
    try:
        return CorrectionStore.model_validate(json.loads(path.read_bytes()))
    except ValueError as error:
        cause = describe_validation_error(error) if isinstance(error, ValidationError) else error
        raise PlanError(
            f"your corrections in {path} are damaged or too new ({cause}): "
            "repair the file, upgrade BlurGuard, or delete the file to go on without them"
        ) from error


@contextmanager
def edit_store(sha256: str) -> Iterator[CorrectionStore]:
    """Yield the store of the source with hash `sha256`, under its lock.

    The store is written atomically if the block changes it and does not raise.
    """
    path = get_store_path(sha256)
    try:
        path.parent.mkdir(mode=0o700, exist_ok=True)
        lock = FileLock(path.with_suffix(".lock")).acquire()
    except OSError as error:
        raise OutputError(f"{path} cannot be written: {describe_cause(error)}") from error
    with lock:
        store = read_store(sha256)
        original_fields = store.model_dump()
        yield store
        if (fields := store.model_dump()) != original_fields:
            with write_atomically(path, mode=0o600) as partial_path:
                partial_path.write_text(json.dumps(fields, separators=(",", ":")))
            logger.debug("wrote %s with %d correction(s)", path, len(store.corrections))
