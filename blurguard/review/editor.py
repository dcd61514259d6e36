"""Editing one file's plan and render options in sync with the disk, with undo and redo."""

import logging
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from threading import Lock, RLock
from typing import NamedTuple

from blurguard.errors import MediaError, UsageError
from blurguard.media.frame import MediaSource
from blurguard.media.source import hash_source, open_media
from blurguard.pipeline.outputs import Job
from blurguard.pipeline.saved_options import (
    SAVED_FIELDS,
    apply_saved_options,
    omit_options,
    save_options,
)
from blurguard.pipeline.source import check_source_hash
from blurguard.pipeline.stored_plans import load_or_analyze_plan
from blurguard.plan.corrections import edit_store, get_store_path, read_store
from blurguard.plan.plan import Plan
from blurguard.plan.storage import find_latest_stored_plan, get_plans_directory
from blurguard.progress import FractionCallback
from blurguard.settings import Cover, Settings, Style

logger = logging.getLogger(__name__)

FileSignature = tuple[int, int, int] | None
UndoCallback = Callable[[], None]
Command = Callable[[], UndoCallback]  # applies an edit, and returns the callback that reverts it


def get_file_signature(path: Path) -> FileSignature:
    """Return the (mtime, size, inode) of `path` for change detection, or None if `stat` fails."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_mtime_ns, status.st_size, status.st_ino


class OpenSource(NamedTuple):
    """One version of the source file."""

    media: MediaSource
    sha256: str
    signature: FileSignature  # taken before the file was opened


class Snapshot(NamedTuple):
    """A consistent view of all that determines the output.

    Nothing mutates its plan, so any thread may read it without a lock.
    """

    source: OpenSource
    plan: Plan
    settings: Settings
    revision: int  # increases whenever another field changes


class PlanEditor:
    """Thread-safe access to one source's plan. Every edit is on disk before its call returns."""

    def __init__(
        self,
        job: Job,
        settings: Settings,
        plan_path: Path | None = None,
    ) -> None:
        """Without a `plan_path`, the editor follows the source's most recently stored plan.

        The fields that were passed to `settings` replace the source's saved render options.
        """
        self.job = job
        self.plan_path = plan_path
        self.snapshot: Snapshot | None = None  # the latest one, which may be stale
        self.external_change_count = 0  # plan changes that this editor did not make
        self._base_settings = settings
        self._follows_latest_plan = plan_path is None
        self._source: OpenSource | None = None  # None while loading, and if loading failed
        self._source_signature: FileSignature = None  # at the start of the latest `load`
        self._plans_directory_signature: FileSignature = None
        self._watched_files: dict[Path, FileSignature] = {}
        self._lock = RLock()

    def load(self, on_progress: FractionCallback) -> None:
        """Open the source and read its plan. Analyze the source if it has no stored plan."""
        source_path = self.job.source
        with self._lock:  # an edit in progress must finish with the source that it began with
            self._source = None
            self._source_signature = signature = get_file_signature(source_path)
        media, sha256 = open_media(source_path), hash_source(source_path)
        settings = self._base_settings
        plan_path = find_latest_stored_plan(sha256) if self._follows_latest_plan else self.plan_path
        if plan_path is None:
            plan_path = load_or_analyze_plan(media, source_path, sha256, settings, on_progress)[1]
        if not all(map(settings.is_omitted, SAVED_FIELDS)):
            saved_options = read_store(sha256).look
            save_options(sha256, apply_saved_options(settings, saved_options, SAVED_FIELDS))
        logger.info("%s: reviewing the plan %s", source_path, plan_path)
        with self._lock:
            self._source = OpenSource(media, sha256, signature)
            self.plan_path = plan_path
            self._watched_files = {}
            self.refresh()

    @property
    def is_loaded(self) -> bool:
        """Whether the source is open. Its plan may still be unreadable."""
        return self._source is not None

    def has_source_changed(self) -> bool:
        """Return whether the source file has changed since the latest `load` began."""
        return get_file_signature(self.job.source) != self._source_signature

    def get_valid_snapshot(self) -> Snapshot | None:
        """Return the latest snapshot, or None if it is not of the source file now on disk.

        Unlike `refresh`, this neither blocks nor reads the plan.
        """
        snapshot = self.snapshot
        if snapshot and snapshot.source.signature == get_file_signature(self.job.source):
            return snapshot
        return None

    def refresh(self) -> Snapshot:
        """Return the current snapshot, rereading the plan if another writer has changed it."""
        with self._lock:
            source = self._source
            if source is None:
                raise UsageError(f"{self.job.source.name} is not ready yet")
            if self.has_source_changed():
                raise MediaError("has changed since it was opened")
            if self._follows_latest_plan:
                self._select_latest_plan(source)
            is_stale = self.plan_path not in self._watched_files or any(
                get_file_signature(path) != signature
                for path, signature in self._watched_files.items()
            )
            if is_stale or not self.snapshot:
                self._read_plan(source)
            assert self.snapshot
            return self.snapshot

    def edit(self, modify_plan: Callable[[Plan], object]) -> UndoCallback:
        """Apply `modify_plan` to a copy of the current plan, and save that copy.

        Return a callback that restores the previous plan and deletes the edit's corrections.
        """
        with self._lock:
            previous = self.refresh()
            change_count = self.external_change_count
            draft = previous.plan.clone()
            modify_plan(draft)
            correction_ids = draft.sync_corrections()
            self._save_plan(previous.source, draft)

        def undo_edit() -> None:
            with self._lock:
                source = self.refresh().source
                if self.external_change_count != change_count:  # restoring would discard it
                    raise UsageError(f"cannot undo: {self.plan_path} was changed outside the page")
                with edit_store(source.sha256) as store:
                    store.corrections = [
                        entry for entry in store.corrections if entry.id not in correction_ids
                    ]
                self._save_plan(source, previous.plan.clone())

        return undo_edit

    def set_render_options(
        self, style: Style | None, cover: Cover | None, only_subjects: bool | None
    ) -> UndoCallback:
        """Save the source's default render options; None leaves an option unchanged.

        Return a callback that restores the previous options.
        """
        with self._lock:
            previous = self.refresh().settings
            style = style or previous.style
            sticker = previous.sticker or self._base_settings.sticker
            settings = replace(
                previous,
                style=style,
                sticker=sticker if style == "sticker" else None,
                cover=cover or previous.cover,
                only_subjects=previous.only_subjects if only_subjects is None else only_subjects,
            )
            self._save_settings(settings)
        return lambda: self._save_settings(previous)

    def _select_latest_plan(self, source: OpenSource) -> None:
        signature = get_file_signature(get_plans_directory())
        if signature != self._plans_directory_signature:
            self.plan_path = find_latest_stored_plan(source.sha256) or self.plan_path
            self._plans_directory_signature = signature

    def _read_plan(self, source: OpenSource) -> None:
        assert self.plan_path
        # Taken first, so that a change during the read triggers another read.
        signatures = self._collect_signatures(source)
        plan = Plan.load(self.plan_path)
        check_source_hash(plan, self.job.source, source.sha256)
        plan.source.path = str(self.job.source.absolute())
        plan.sync_corrections()  # records the manual edits, and starts tracking the file
        if self.snapshot and _is_same_plan(plan, self.snapshot.plan):
            plan = self.snapshot.plan
        else:
            self.external_change_count += 1
        self._update_snapshot(source, plan)
        self._watched_files = signatures

    def _save_plan(self, source: OpenSource, plan: Plan) -> None:
        assert self.plan_path
        plan.save(self.plan_path)
        self._update_snapshot(source, plan)
        self._watched_files = self._collect_signatures(source)

    def _save_settings(self, settings: Settings) -> None:
        with self._lock:
            snapshot = self.refresh()
            save_options(snapshot.source.sha256, settings)
            self._update_snapshot(snapshot.source, snapshot.plan)
            self._watched_files = self._collect_signatures(snapshot.source)

    def _collect_signatures(self, source: OpenSource) -> dict[Path, FileSignature]:
        """Return the signatures of the correction store and of every plan file that feeds it."""
        assert self.plan_path
        store_path = get_store_path(source.sha256)
        signatures = {store_path: get_file_signature(store_path)}
        plan_paths = self.plan_path, *map(Path, read_store(source.sha256).files)
        return signatures | {path: get_file_signature(path) for path in plan_paths}

    def _update_snapshot(self, source: OpenSource, plan: Plan) -> None:
        settings = omit_options(self._base_settings, SAVED_FIELDS)
        settings = apply_saved_options(settings, read_store(source.sha256).look, SAVED_FIELDS)
        old = self.snapshot
        if not (old and old.source is source and old.plan is plan and old.settings == settings):
            self.snapshot = Snapshot(source, plan, settings, old.revision + 1 if old else 1)


def _is_same_plan(first: Plan, second: Plan) -> bool:
    return (first.source, first.people, first.stamp) == (second.source, second.people, second.stamp)


@dataclass
class _HistoryEntry:
    label: str
    commands: list[tuple[PlanEditor, Command]]
    undo_callbacks: list[UndoCallback] = field(default_factory=list)
    external_change_counts: list[int] = field(default_factory=list)  # per editor, at execution

    def get_current_change_counts(self) -> list[int]:
        return [editor.external_change_count for editor, _ in self.commands]

    def is_valid(self) -> bool:
        """Return False after an external change, which undoing this entry would discard."""
        return self.external_change_counts == self.get_current_change_counts()


class EditHistory:
    """The undo and redo stacks that all files of a session share."""

    def __init__(self, max_entries: int) -> None:
        self._undo_stack: deque[_HistoryEntry] = deque(maxlen=max_entries)
        self._redo_stack: deque[_HistoryEntry] = deque()
        self._lock = Lock()

    @property
    def undo_label(self) -> str | None:
        return _find_latest_valid_label(self._undo_stack)

    @property
    def redo_label(self) -> str | None:
        return _find_latest_valid_label(self._redo_stack)

    def execute(self, label: str, commands: list[tuple[PlanEditor, Command]]) -> None:
        """Run `commands`, each paired with the editor that it changes, as one entry `label`."""
        with self._lock:
            self._run_entry(_HistoryEntry(label, commands))
            self._redo_stack.clear()

    def undo(self) -> str:
        """Revert the latest valid entry, and return its label."""
        with self._lock:
            entry = _pop_valid_entry(self._undo_stack, "undo")
            while entry.undo_callbacks:
                entry.undo_callbacks.pop()()
            self._redo_stack.append(entry)
            return entry.label

    def redo(self) -> str:
        """Run the most recently reverted valid entry again, and return its label."""
        with self._lock:
            entry = _pop_valid_entry(self._redo_stack, "redo")
            self._run_entry(entry)
            return entry.label

    def _run_entry(self, entry: _HistoryEntry) -> None:
        """If a command fails, those before it stay applied, and can be undone."""
        try:
            for _, command in entry.commands:
                entry.undo_callbacks.append(command())
        finally:
            del entry.commands[len(entry.undo_callbacks) :]
            entry.external_change_counts = entry.get_current_change_counts()
            if entry.commands:
                self._undo_stack.append(entry)


def _find_latest_valid_label(stack: deque[_HistoryEntry]) -> str | None:
    # Iterates over a copy, as another thread may change the stack.
    return next((entry.label for entry in reversed(list(stack)) if entry.is_valid()), None)


def _pop_valid_entry(stack: deque[_HistoryEntry], operation: str) -> _HistoryEntry:
    while stack:
        for editor, _ in stack[-1].commands:
            editor.refresh()
        if (entry := stack.pop()).is_valid():
            return entry
    raise UsageError(f"there is nothing to {operation}")
