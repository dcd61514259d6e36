"""Reading and writing plan files, and finding the plans in the data directory."""

import hashlib
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from blurguard.errors import PlanError, describe_cause
from blurguard.plan.parse_errors import describe_parse_error
from blurguard.plan.schema import DUPLICATE_KEY, PLAN_VERSION, PlanContent
from blurguard.utils.directories import KEY_LENGTH, get_data_directory
from blurguard.utils.filesystem import write_atomically

MAX_PLAN_BYTES = 256 * 2**20
READ_CHUNK_BYTES = 2**20


@dataclass(frozen=True)
class PlanFile:
    """A plan as read from `path`, before any corrections are applied."""

    path: Path
    content: PlanContent
    digest: str  # SHA-256 of the file
    mtime_ns: int


def read_plan_bytes(path: Path) -> bytes:
    """Return the content of `path`, which may be a stream, unless it exceeds `MAX_PLAN_BYTES`."""
    content = bytearray()
    try:
        with path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size  # 0 for a stream
            while size <= MAX_PLAN_BYTES and (chunk := file.read(READ_CHUNK_BYTES)):
                content += chunk
                size = len(content)
    except OSError as error:
        raise PlanError(f"{path} cannot be read: {describe_cause(error)}") from error
    if size > MAX_PLAN_BYTES:
        limit_mb = MAX_PLAN_BYTES // 2**20
        raise PlanError(f"{path} is not a valid plan: it is past the limit of {limit_mb} MB")
    return bytes(content)


def read_plan(path: Path) -> PlanFile:
    """Return the validated plan at `path`, with its source and sticker paths made absolute."""
    file_bytes = read_plan_bytes(path)
    try:
        fields = json.loads(file_bytes, object_pairs_hook=_mark_duplicate_keys)
        _check_format_and_version(fields)
        # Version 1 lacks only the provenance, which `infer_provenance` supplies.
        content = PlanContent.model_validate(fields | {"version": PLAN_VERSION})
    except (ValueError, RecursionError, PlanError) as error:
        cause = describe_parse_error(error, file_bytes)
        raise PlanError(f"{path} is not a valid plan: {cause}") from error
    directory = path.absolute().parent
    content.source.path = os.fspath(directory / content.source.path)
    for person in content.people:
        if person.sticker:
            person.sticker = os.fspath(directory / person.sticker)
    digest = hashlib.sha256(file_bytes).hexdigest()
    return PlanFile(path, content, digest, path.stat().st_mtime_ns)


def _mark_duplicate_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key, value in pairs:
        fields[key] = DUPLICATE_KEY if key in fields else value
    return fields


def _check_format_and_version(fields: Any) -> None:
    if not isinstance(fields, dict) or fields.get("format") != "blurguard-plan":
        raise PlanError('format: must be "blurguard-plan"')
    version = fields.get("version")
    if not isinstance(version, int | float) or version < 1 or version % 1:
        raise PlanError("version: must be a whole number")
    if version > PLAN_VERSION:
        raise PlanError(f"version: {version} is newer than this BlurGuard knows, so upgrade it")


def write_plan(plan: PlanContent, path: Path) -> str:
    """Write `plan` atomically to `path`, readable only by its owner, and return its SHA-256."""
    digest = hashlib.sha256()
    with write_atomically(path, mode=0o600) as partial_path, partial_path.open("wb") as file:
        for chunk in map(str.encode, iter_json_chunks(plan)):
            file.write(chunk)
            digest.update(chunk)
    return digest.hexdigest()


def iter_json_chunks(plan: PlanContent) -> Iterator[str]:
    """Yield the JSON text of `plan`, with one line per field and per track for manual editing."""
    header = _format_fields(plan.model_dump(exclude={"people", "stamp"}), " ")
    yield f'{{\n{header} "people": [\n'
    for index, person in enumerate(plan.people):
        fields = _format_fields(person.model_dump(exclude={"tracks"}, exclude_none=True), "   ")
        tracks = ",\n".join(f"    {_to_compact_json(track)}" for track in person.tracks)
        yield ",\n" if index else ""
        yield f'  {{\n{fields}   "tracks": [\n{tracks}\n   ]\n  }}'
    yield f'\n ],\n "stamp": {_to_compact_json(plan.stamp and plan.stamp.model_dump())}\n}}\n'


def _format_fields(fields: dict[str, Any], indent: str) -> str:
    return "".join(f'{indent}"{key}": {json.dumps(value)},\n' for key, value in fields.items())


def _to_compact_json(value: object) -> str:
    return json.dumps(value, separators=(",", ":"))


def get_plans_directory() -> Path:
    """Return the directory of the stored plans. It may not exist yet."""
    return get_data_directory() / "plans"


def list_stored_plans(sha256: str) -> list[Path]:
    """Return the sorted paths of the stored plans of the source with hash `sha256`."""
    if not sha256.isalnum():  # it comes from an editable file, and goes into a glob pattern
        return []
    return sorted(get_plans_directory().glob(f"{sha256[:KEY_LENGTH]}*.json"))


def find_latest_stored_plan(sha256: str) -> Path | None:
    """Return the most recently used or changed stored plan of the source with hash `sha256`."""
    # Version 1 also stored partial plans, which hold only the corrected people.
    paths = (path for path in list_stored_plans(sha256) if not path.stem.endswith("-corrections"))
    return max(paths, key=lambda path: path.stat().st_mtime_ns, default=None)
