"""The records by which BlurGuard recognizes its outputs, and knows what each of them hides.

`outputs/SOURCE/` in the data directory holds a record per output, and the plan of each coverage.
Versions up to 0.3 wrote `records/`, whose entries name neither their output nor what it hides.
That directory is only read: an entry is imported once its output has been found.
"""

import json
import logging
from bisect import bisect_left
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from itertools import product
from pathlib import Path
from threading import Lock
from typing import Any, get_args

from blurguard.errors import OutputError, PlanError, describe_cause
from blurguard.pipeline.coverage import Coverage
from blurguard.pipeline.render_options import compute_render_options_key
from blurguard.plan.plan import Plan
from blurguard.plan.storage import list_stored_plans, read_plan, write_plan
from blurguard.settings import Cover, Settings, Style
from blurguard.utils.directories import KEY_LENGTH, compute_key, get_data_directory
from blurguard.utils.filesystem import hash_file, is_same_file, resolve_path, write_atomically

logger = logging.getLogger(__name__)

RECORD_SUFFIX = ".record.json"
RECORDED_SETTINGS = ("everyone", "keep", "hide", "keep_above", "cover", "only_subjects")
MAX_LEGACY_MTIME_OFFSET_SECONDS = 24 * 3600  # from an output to its record; FAT has no time zone

_legacy_import_lock = Lock()


@dataclass(frozen=True, kw_only=True)
class OutputRecord:
    """The provenance of an output. The field names are the keys of the stored JSON."""

    source: str  # the source's resolved path
    sha256: str  # of the source
    output: str  # the resolved path at which it was written
    output_sha256: str
    output_size: int  # in bytes
    in_output_directory: bool  # as opposed to beside the source, or under a name that was passed
    recipe: str  # key of everything that determines the output's content
    coverage: str = ""  # `Coverage.key`; empty if imported
    legacy_coverage: str = ""  # see `_infer_legacy_coverage`
    settings: dict[str, Any] = field(default_factory=dict)  # the `RECORDED_SETTINGS`
    started_ns: int = 0  # Unix time at which its run opened the source
    notices: list[str] = field(default_factory=list)  # from encoding it


def get_recorded_settings(settings: Settings) -> dict[str, Any]:
    """Return the value of `OutputRecord.settings` for `settings`."""
    references = {name: list(map(str, getattr(settings, name))) for name in ("keep", "hide")}
    return {name: getattr(settings, name) for name in RECORDED_SETTINGS} | references


def save_output_record(record: OutputRecord, plan: Plan | None = None) -> None:
    """Store `record`, and the `plan` that its output was rendered from, if that is known."""
    if plan:
        write_plan(plan, _get_plan_path(record))
    name = f"{record.output_sha256[:KEY_LENGTH]}-{compute_key(record.output)}{RECORD_SUFFIX}"
    with write_atomically(_get_source_directory(record.sha256) / name, 0o600) as partial_path:
        partial_path.write_text(json.dumps(asdict(record)))


def list_output_records(sha256: str) -> list[OutputRecord]:
    """Return the record of every output that was written from the source with hash `sha256`."""
    return _read_records(_get_source_directory(sha256).glob(f"*{RECORD_SUFFIX}"))


def check_output_replaceable(
    source: Path, source_sha256: str, output: Path, overwrite: bool
) -> OutputRecord | None:
    """Raise `OutputError` if something at `output` must not be replaced.

    An unmodified output of the same source may be replaced, and its record is returned. Any other
    file needs `overwrite`. The source itself is never replaced.
    """
    try:
        output.stat()
    except FileNotFoundError:
        return None
    except OSError as error:
        raise OutputError(f"{output} cannot be written: {describe_cause(error)}") from error
    if is_same_file(output, source):
        raise OutputError(f"its output {output} is the source itself")
    if not output.is_file():
        raise OutputError(f"its output {output} exists and is not a file")
    record = _find_record(output, source_sha256)
    if record and record.sha256 == source_sha256:
        return record
    if overwrite:
        return None
    if not record:
        origin = "is not a file that we wrote"
    elif record.source == str(resolve_path(source)):
        origin = "was made from other footage of the same name"
    else:
        origin = f"was made from {record.source}"
    raise OutputError(f"its output {output} exists and {origin}: pass --overwrite")


def _find_record(output: Path, source_sha256: str) -> OutputRecord | None:
    """Return the record of the file at `output`, or None if it is not an unmodified output.

    The file is recognized by its content. A record of the source with hash `source_sha256` takes
    precedence. Raises `OSError` if `output` cannot be read.
    """
    output_sha256, resolved_output = hash_file(output), str(resolve_path(output))
    pattern = f"{output_sha256[:KEY_LENGTH]}-*{RECORD_SUFFIX}"
    if records := _read_records(_get_source_directory(source_sha256).glob(pattern)):
        return max(records, key=lambda record: record.output == resolved_output)
    return _import_legacy_record(output, output_sha256) or next(
        iter(_read_records(_get_records_directory().glob(f"*/{pattern}"))), None
    )


def load_coverage(record: OutputRecord, current: Coverage | None) -> Coverage | None:
    """Return what the output of `record` hides, or None if that is not known.

    `current` is what is to be hidden now, if known. An imported record may turn out to match it.
    """
    if not record.coverage:
        return _infer_legacy_coverage(record, current)
    plan = _read_unresolved_plan(_get_plan_path(record))
    return Coverage(plan, Settings(**record.settings)) if plan else None


def _get_records_directory() -> Path:
    return get_data_directory() / "outputs"


def _get_source_directory(sha256: str) -> Path:
    return _get_records_directory() / compute_key(sha256)


def _get_plan_path(record: OutputRecord) -> Path:
    return _get_source_directory(record.sha256) / f"{record.coverage}.plan.json"


def _read_records(paths: Iterable[Path]) -> list[OutputRecord]:
    records = []
    for path in sorted(paths):
        try:
            records.append(OutputRecord(**json.loads(path.read_bytes())))
        except (OSError, ValueError, TypeError) as error:
            logger.info("ignoring the damaged record %s: %s", path, error)
    return records


def _read_unresolved_plan(path: Path) -> Plan | None:
    """Return the plan at `path` as it was written, without newer corrections."""
    try:
        return Plan.model_construct(**dict(read_plan(path).content))
    except PlanError as error:
        logger.info("ignoring a plan of an earlier output: %s", error)
        return None


def import_legacy_records(
    search_key: str, list_files: Callable[[], Iterable[Path]]
) -> list[OutputRecord]:
    """Import and return the legacy records of `list_files()`, once per `search_key`.

    Only a file's hash leads to its record. So that a library of other footage is not hashed, a
    file must be named after a recorded source, or have about the mtime of a record.
    """
    legacy_directory = _get_legacy_directory()
    if not legacy_directory.is_dir():
        return []
    marker_name = compute_key(search_key, legacy_directory.stat().st_mtime_ns)
    marker_path = _get_records_directory() / "imported" / marker_name
    with _legacy_import_lock:
        if marker_path.exists():
            return []
        records = []
        for path in _select_legacy_candidates(list(list_files())):
            with suppress(OSError):
                if record := _import_legacy_record(path, hash_file(path)):
                    records.append(record)
        # A full disk must leave no marker, so this writes content, unlike `touch`.
        with suppress(OutputError), write_atomically(marker_path, 0o600) as partial_path:
            partial_path.write_text(search_key)
        return records


def _get_legacy_directory() -> Path:
    return get_data_directory() / "records"


def _select_legacy_candidates(paths: list[Path]) -> list[Path]:
    source_names, mtimes = set(), []
    for record_path in _get_legacy_directory().glob("*.json") if paths else ():
        with suppress(OSError, ValueError, LookupError, TypeError):
            source_names.add(_strip_suffixes(Path(json.loads(record_path.read_bytes())["source"])))
            mtimes.append(record_path.stat().st_mtime)
    mtimes.sort()
    candidates = []
    for path in paths:
        with suppress(OSError):
            mtime, offset = path.stat().st_mtime, MAX_LEGACY_MTIME_OFFSET_SECONDS
            is_near = bisect_left(mtimes, mtime - offset) < bisect_left(mtimes, mtime + offset)
            if is_near or _strip_suffixes(path) in source_names:
                candidates.append(path)
    return candidates


def _strip_suffixes(path: Path) -> str:
    return path.name.partition(".")[0]


def _import_legacy_record(output: Path, output_sha256: str) -> OutputRecord | None:
    resolved_output = resolve_path(output)
    legacy_path = _get_legacy_directory() / f"{compute_key(resolved_output, output_sha256)}.json"
    try:
        fields = json.loads(legacy_path.read_bytes())
        record = OutputRecord(
            source=fields["source"],
            sha256=fields["sha256"],
            output=str(resolved_output),
            output_sha256=output_sha256,
            output_size=output.stat().st_size,
            in_output_directory=output.stem == Path(fields["source"]).stem,
            recipe=fields["recipe"],
            legacy_coverage=fields.get("covering", ""),
        )
    except (OSError, ValueError, LookupError, TypeError):  # missing or damaged
        return None
    with suppress(OutputError):  # a stale output must be found on a full disk, too
        save_output_record(record)
    return record


def _infer_legacy_coverage(record: OutputRecord, current: Coverage | None) -> Coverage | None:
    """Return the coverage of an imported `record`, if a plan that still exists reproduces its key.

    That key is a hash of the plan's people and the render options, so every option is tried.
    """
    flags = False, True
    options = [
        Settings(style=style, cover=cover, only_subjects=only_subjects)
        for style, cover, only_subjects in product(get_args(Style), get_args(Cover), flags)
    ]
    plans = list(filter(None, map(_read_unresolved_plan, list_stored_plans(record.sha256))))
    if current:
        plans.append(current.plan)
        options.append(current.settings)  # it may have a sticker file
    for plan in plans:
        person_keys = Coverage(plan, Settings()).person_keys
        for settings, thorough in product(options, flags):
            options_key = compute_render_options_key(plan, settings), thorough
            if compute_key(person_keys, options_key) == record.legacy_coverage:
                return Coverage(plan, settings)
    return None
