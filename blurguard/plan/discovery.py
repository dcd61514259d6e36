"""Finding the plan files of a source that may hold new edits, wherever its project has moved."""

import logging
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from blurguard.errors import PlanError, describe_cause
from blurguard.plan.corrections import CorrectionStore
from blurguard.plan.storage import (
    PlanFile,
    get_plans_directory,
    list_stored_plans,
    read_plan,
    read_plan_bytes,
)
from blurguard.utils.filesystem import hash_file, is_directory, is_file, resolve_path

logger = logging.getLogger(__name__)

MISSING_DIGEST = ""  # of a tracked file that is no longer at its path


def get_file_key(path: Path) -> str:
    """Return the key of the plan file at `path` in `CorrectionStore.files`."""
    return str(resolve_path(path))


def find_changed_plan_files(
    store: CorrectionStore,
    sha256: str,
    source_path: Path,
    named_paths: Sequence[Path] = (),
    loaded_file: PlanFile | None = None,
    skip_invalid: bool = False,
) -> list[PlanFile]:
    """Return the plan files of source `sha256` that differ from their state in `store`.

    `loaded_file` is always among them, and is not read again. The others are among the tracked
    and stored plans, `named_paths`, and the paths to which a tracked plan may have moved with those
    or with `source_path`. Missing files are marked in `store`. An invalid plan may hold a hide, so
    it raises `PlanError`, unless `skip_invalid` marks it as missing too.
    """
    paths = [*list_stored_plans(sha256), *named_paths]
    candidates = _iter_relocated_files(store.files, [source_path, *named_paths])
    paths += (candidate for candidate in candidates if _contains_hash(candidate, sha256))
    files = [loaded_file] if loaded_file else []
    loaded_keys = {get_file_key(file.path) for file in files}
    for key in sorted({*store.files, *map(get_file_key, paths)} - loaded_keys):
        path, tracked = Path(key), store.files.get(key)
        try:
            if path.is_file():  # which raises if its directory is inaccessible
                if tracked and hash_file(path) == tracked.digest:
                    continue
                if (file := read_plan(path)).content.source.sha256 == sha256:
                    logger.info("checking the changed plan %s for edits", path)
                    files.append(file)
                    continue
        except (PlanError, OSError) as error:
            if not skip_invalid:
                cause = (
                    error if isinstance(error, PlanError) else f"{path}: {describe_cause(error)}"
                )
                raise PlanError(f"{cause}; it may hide someone, so repair or delete it") from error
        if tracked and tracked.digest != MISSING_DIGEST:
            logger.info("%s is no longer a plan of %s", path, source_path)
            tracked.digest = MISSING_DIGEST
    return files


def _iter_relocated_files(keys: Collection[str], anchor_paths: Sequence[Path]) -> Iterator[Path]:
    """Yield the untracked files that may be those in `keys`, in a moved or copied directory."""
    paths = list(map(Path, keys))
    for directory in {path.parent for path in paths} - {resolve_path(get_plans_directory())}:
        names = [path.name for path in paths if path.parent == directory]
        for destination in set(_iter_destinations(directory, anchor_paths)) - {directory}:
            candidates = [destination / name for name in names] if is_directory(destination) else []
            yield from (
                path for path in filter(is_file, candidates) if get_file_key(path) not in keys
            )


def _iter_destinations(directory: Path, anchor_paths: Sequence[Path]) -> Iterator[Path]:
    """Yield the paths that `directory` would have if it, or one above it, were moved or copied.

    The moved directory has become the working directory or one above any of `anchor_paths`, or has
    been renamed in place.
    """
    roots = {Path(), *(parent for anchor in anchor_paths for parent in anchor.parents)}
    for moved in (directory, *directory.parents):
        relative_path = directory.relative_to(moved)
        yield from (root / relative_path for root in roots)
        if not is_directory(moved) and is_directory(moved.parent):
            with suppress(OSError):
                yield from (sibling / relative_path for sibling in moved.parent.iterdir())


def _contains_hash(path: Path, sha256: str) -> bool:
    """Return whether the file at `path`, which need not be a valid plan, contains `sha256`."""
    try:
        return sha256.encode() in read_plan_bytes(path).replace(b"\0", b"")  # also in UTF-16
    except PlanError:
        return False
