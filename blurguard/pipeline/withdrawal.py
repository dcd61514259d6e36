"""Withdrawal: moving an output that shows something now hidden into the data directory."""

import logging
import os
import shutil
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from blurguard.errors import BlurGuardError, OutputError, describe_cause
from blurguard.media import formats
from blurguard.media.source import hash_source
from blurguard.pipeline.coverage import Coverage
from blurguard.pipeline.decisions import resolve_decisions
from blurguard.pipeline.output_records import (
    OutputRecord,
    import_legacy_records,
    list_output_records,
    load_coverage,
)
from blurguard.pipeline.outputs import OUTPUT_MARKER, Job
from blurguard.plan.schema import Person
from blurguard.settings import Settings
from blurguard.utils.directories import compute_key, get_data_directory
from blurguard.utils.filesystem import hash_file, is_file, normalize_path, resolve_path

logger = logging.getLogger(__name__)

RETENTION_DAYS = 30
SECONDS_PER_DAY = 24 * 3600

RecordPredicate = Callable[[OutputRecord], bool]


class Withdrawer:
    """Withdraws the stale outputs of the source of `job`, and remembers what it did.

    An output is stale if it shows something that is now hidden. docs/usage.md says which
    directories are searched. A stale output elsewhere, or one that is an input, gets a notice.
    """

    def __init__(self, job: Job, settings: Settings) -> None:
        self.withdrawn_to: dict[Path, Path] = {}  # from each output's former path
        self.notices: list[str] = []
        self._job, self._settings = job, settings
        self._has_checked_plan = False
        # A directory that also holds the source is a working directory, not one to upload whole.
        self._is_recursive = job.output_directory is not None and not resolve_path(
            job.source
        ).is_relative_to(resolve_path(job.output_directory))
        self._directory = job.output.parent
        if job.output_directory and self._is_recursive:
            self._directory = job.output_directory

    def withdraw_stale_outputs(self, required: Coverage) -> None:
        """Withdraw each output that does not hide all that `required` hides.

        Raises `OutputError`, naming them, if any cannot be moved.
        """

        def is_stale(record: OutputRecord) -> bool:
            coverage = load_coverage(record, required)
            return not (coverage.includes(required) if coverage else required.is_empty)

        self._has_checked_plan = True
        self._withdraw(required.plan.source.sha256, is_stale, required.key)

    def withdraw_after_failure(self, can_move: bool) -> None:
        """Like `withdraw_stale_outputs`, if the job has failed without reaching that call.

        Each output's own plan stands in for the new one. Unless `can_move`, stale outputs only get
        a notice. Raises `MediaError` if the source cannot be hashed.
        """
        if self._has_checked_plan:
            return
        unverified_outputs = []

        def is_stale(record: OutputRecord) -> bool:
            if not (coverage := load_coverage(record, None)):
                return True
            current = Coverage(coverage.plan, self._settings)
            try:
                decisions = resolve_decisions(coverage.plan, self._job.source, self._settings)
                current = Coverage(decisions.plan, decisions.settings)
            except BlurGuardError:  # the corrections cannot be read, so only the options count
                unverified_outputs.append(record)
            return not coverage.includes(_predict_coverage(current, coverage.settings))

        self._withdraw(hash_source(self._job.source), is_stale, can_move=can_move)
        if unverified_outputs:
            self.notices += [
                f"{path} is from an earlier run, and could not be checked against your corrections"
                for path, _ in self._find_outputs(unverified_outputs, lambda record: True)
            ]

    def discard_replaced_output(self) -> None:
        """Delete the withdrawn file whose path a new output has taken, as any rerun would have."""
        if destination := self.withdrawn_to.pop(self._job.output, None):
            shutil.rmtree(destination.parent, ignore_errors=True)

    def is_searched(self, path: Path, record: OutputRecord) -> bool:
        """Return whether the output of `record`, at `path`, is subject to withdrawal by the job."""
        directory, output = resolve_path(path.parent), self._job.output
        is_sibling = directory == resolve_path(output.parent)
        if self._is_recursive:
            return is_sibling or directory.is_relative_to(resolve_path(self._directory))
        have_markers = path.stem.endswith(OUTPUT_MARKER) and output.stem.endswith(OUTPUT_MARKER)
        return is_sibling and (
            path.stem == output.stem or have_markers or record.in_output_directory
        )

    def _withdraw(
        self, sha256: str, is_stale: RecordPredicate, current_key: str = "", can_move: bool = True
    ) -> None:
        """Withdraw each output of source `sha256` that `is_stale` and lacks `current_key`."""
        search_key = compute_key(resolve_path(self._directory), self._is_recursive)
        imported = import_legacy_records(
            search_key, lambda: _iter_media_files(self._directory, self._is_recursive)
        )
        records = list_output_records(sha256) + [
            record for record in imported if record.sha256 == sha256
        ]
        current_hashes = {
            record.output_sha256
            for record in records
            if current_key and record.coverage == current_key
        }
        records = [record for record in records if record.output_sha256 not in current_hashes]
        self.notices, failures = [], []
        for path, record in self._find_outputs(records, is_stale):
            problem = f"{path} may show something that is now hidden"
            if self._is_input(path):
                self.notices.append(f"{problem}, and stays because it is an input")
            elif not self.is_searched(path, record):
                self.notices.append(f"{problem}, and stays because this run does not write there")
            elif not can_move:
                self.notices.append(f"{problem}, and stays because this run could not start")
            else:
                try:
                    self._move_output(path)
                except OSError as error:
                    failures.append(f"{problem}, and cannot be withdrawn ({describe_cause(error)})")
        if failures:
            raise OutputError(f"{'; '.join(failures)}: move or delete it yourself")

    def _find_outputs(
        self, records: list[OutputRecord], is_selected: RecordPredicate
    ) -> Iterator[tuple[Path, OutputRecord]]:
        """Yield each file that is the unmodified output of one of `records` that `is_selected`.

        A file is looked for at its recorded path, and under any name in the searched directory.
        """
        found_paths = set()
        for record in records:
            index = _index_by_size(self._directory, self._is_recursive, self._job.batch.id)
            candidates = {
                self._shorten_path(Path(record.output)),
                *index.get(record.output_size, ()),
            }
            paths = sorted(path for path in candidates if _get_size(path) == record.output_size)
            if paths and is_selected(record):
                for path in paths:
                    if path not in found_paths and _has_content(path, record):
                        found_paths.add(path)
                        yield path, record

    def _shorten_path(self, path: Path) -> Path:
        """Return the resolved `path` as the user wrote its directory, if that is searched."""
        for directory in (self._directory, self._job.output.parent):
            with suppress(ValueError):
                return directory / path.relative_to(resolve_path(directory))
        return path

    def _is_input(self, path: Path) -> bool:
        settings = self._settings
        arguments = filter(
            None, [self._job.source, settings.sticker, *settings.keep, *settings.hide]
        )
        inputs = self._job.batch.inputs | {normalize_path(Path(name)) for name in arguments}
        return not inputs.isdisjoint(map(normalize_path, (path, path.parent)))

    def _move_output(self, path: Path) -> None:
        parent = _get_withdrawn_directory()
        parent.mkdir(mode=0o700, exist_ok=True)
        directory = Path(tempfile.mkdtemp(prefix=time.strftime("%Y-%m-%d-"), dir=parent))
        try:
            shutil.move(path, directory / path.name)
        except OSError:
            shutil.rmtree(directory, ignore_errors=True)  # a move across drives leaves a copy
            if path.exists():  # else a concurrent job has withdrawn it
                raise
        else:
            self.withdrawn_to[path] = directory / path.name
            logger.info("%s", describe_withdrawal(path, directory / path.name))


def _predict_coverage(current: Coverage, earlier: Settings) -> Coverage:
    """Return `current`, whose analysis used the `earlier` settings, as its own settings might be.

    Every kept person whom a new analysis with them could hide is hidden.
    """
    settings, plan = current.settings, current.plan.clone()
    has_new_rule = settings.everyone > earlier.everyone or any(
        str(reference) not in earlier.hide for reference in settings.hide
    )
    has_lost_keep = not set(earlier.keep) <= set(map(str, settings.keep))

    def may_be_hidden(person: Person) -> bool:
        if person.by == "model" and settings.keep_above > earlier.keep_above:
            return (person.probability or 0) <= settings.keep_above
        return person.by == "cast" and has_lost_keep

    if has_new_rule:
        plan.people = [person for person in plan.people if person.kind != "clear"]
    for person in plan.people:
        if person.kind == "face" and (has_new_rule or may_be_hidden(person)):
            person.verdict = "hide"
    return Coverage(plan, settings)


@lru_cache(8)
def _index_by_size(directory: Path, is_recursive: bool, batch_id: str) -> dict[int, list[Path]]:
    """Return the media files in `directory` by size in bytes. `batch_id` is only a cache key."""
    index = defaultdict(list)
    for path in _iter_media_files(directory, is_recursive):
        index[_get_size(path)].append(path)
    return index


def _iter_media_files(directory: Path, is_recursive: bool) -> Iterator[Path]:
    withdrawn_directory = resolve_path(_get_withdrawn_directory())
    for parent, directory_names, file_names in os.walk(directory):
        if resolve_path(Path(parent)) == withdrawn_directory or not is_recursive:
            directory_names.clear()
        paths = (Path(parent, name) for name in file_names)
        yield from (path for path in paths if formats.is_media(path) and is_file(path))


def _get_size(path: Path) -> int:
    """Return the size of `path` in bytes, or -1 if it is missing."""
    try:
        return path.stat().st_size
    except OSError:
        return -1


def _has_content(path: Path, record: OutputRecord) -> bool:
    """Return whether `path` is the output of `record`. An unreadable file is, at its own path."""
    try:
        return hash_file(path) == record.output_sha256
    except OSError:
        return str(resolve_path(path)) == record.output


def _get_withdrawn_directory() -> Path:
    return get_data_directory() / "withdrawn"


def describe_withdrawal(path: Path, destination: Path) -> str:
    """Return a lowercase sentence that says that the output at `path` is now at `destination`."""
    return (
        f"withdrew {path}, which may show something that is now hidden: "
        f"it is kept for {RETENTION_DAYS} days at {destination}"
    )


def delete_expired_outputs() -> None:
    """Delete the outputs that were withdrawn more than `RETENTION_DAYS` ago."""
    expiry_time = time.time() - RETENTION_DAYS * SECONDS_PER_DAY
    for directory in _get_withdrawn_directory().glob("*"):
        with suppress(OSError):
            if directory.stat().st_mtime < expiry_time:  # the move set it; the file keeps its own
                shutil.rmtree(directory)
                logger.info("deleted %s, withdrawn over %d days ago", directory, RETENTION_DAYS)
