"""A review session: its files, and the background threads that work on them."""

import logging
import os
import shutil
import tempfile
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from threading import Event, RLock, Thread
from typing import get_args

from filelock import FileLock, Timeout

from blurguard.batch.discovery import discover_jobs
from blurguard.errors import UsageError
from blurguard.pipeline.outputs import create_job
from blurguard.plan.plan import Plan
from blurguard.review.editor import EditHistory, PlanEditor
from blurguard.review.file import ReviewFile, Task, TaskKind
from blurguard.review.gallery import Gallery
from blurguard.review.images import FrameRenderer
from blurguard.review.serialization import JsonObject
from blurguard.settings import Settings
from blurguard.utils.directories import get_data_directory

logger = logging.getLogger(__name__)

BACKGROUND_TASK_KINDS: tuple[TaskKind, ...] = "open", "preview", "render"


@dataclass(frozen=True)
class ReviewConfig:
    poll_interval_seconds: float = 0.3  # between checks for external changes and for cancellation
    max_history_entries: int = 200
    thumbnail_batch_size: int = 24  # one page of cards: CARDS_PER_PAGE in static/cards.js
    max_frame_area_px: int = 1920 * 1080  # of the paused frame that the page displays


DEFAULT_REVIEW_CONFIG = ReviewConfig()


def create_editors(
    input_path: Path, output_path: Path | None, settings: Settings
) -> list[PlanEditor]:
    """Return an editor for each source in `input_path`: a plan, a media file or a directory."""
    if input_path.suffix.lower() == ".json":
        source = Path(Plan.load(input_path).source.path)
        job = create_job(source, output_path, settings.codec)
        return [PlanEditor(job, settings, input_path)]
    jobs = discover_jobs([input_path], output_path, settings.codec)
    if not jobs:
        raise UsageError(f"there are no videos or photos in {input_path}")
    return [PlanEditor(job, settings, None) for job in jobs]


class PreviewDirectory:
    """A session's directory of preview videos, marked as in use by a file lock.

    Previews show everyone, so it lies in the user's data directory, not in a shared one.
    """

    def __init__(self) -> None:
        parent = get_data_directory() / "previews"
        parent.mkdir(mode=0o700, exist_ok=True)
        # Until a new directory is locked, another session would take it for a stale one.
        with FileLock(parent.with_suffix(".lock")):
            for directory in parent.iterdir():  # an unlocked one belongs to a session that crashed
                with suppress(Timeout, OSError), FileLock(directory / "lock", timeout=0):
                    shutil.rmtree(directory, ignore_errors=True)
            self.path = Path(tempfile.mkdtemp(dir=parent))
            self._lock = FileLock(self.path / "lock", thread_local=False)
            self._lock.acquire()

    def remove(self) -> None:
        self._lock.release()
        shutil.rmtree(self.path, ignore_errors=True)


class ReviewSession:
    """Opens the files of `editors` in the background, and watches them until `close`.

    With `finishes_run`, `finished` is set once Render all has processed every file.
    """

    def __init__(
        self,
        editors: list[PlanEditor],
        settings: Settings,
        finishes_run: bool = False,
        config: ReviewConfig = DEFAULT_REVIEW_CONFIG,
    ) -> None:
        names = _make_display_names([editor.job.source for editor in editors])
        self.files = [
            ReviewFile(index, names[index], editor, config.thumbnail_batch_size)
            for index, editor in enumerate(editors)
        ]
        self.history = EditHistory(config.max_history_entries)
        self.frame_renderer = FrameRenderer(config.max_frame_area_px)
        self.gallery = Gallery(self.files, settings)
        self.finishes_run = finishes_run
        self.finished = Event()
        self._poll_interval_seconds = config.poll_interval_seconds
        self._render_batch: list[Task] = []
        self._closed = Event()
        self._task_lock = RLock()  # makes checking, starting and cancelling tasks atomic
        self._executors = {kind: ThreadPoolExecutor(1) for kind in BACKGROUND_TASK_KINDS}
        self._preview_directory = PreviewDirectory()
        for file in self.files:
            self._start_task(file, "open", file.open)
        # Two threads, so that slow grouping does not delay the detection of changes.
        self._watchers = [
            Thread(target=self._run_periodically, args=[callback], daemon=True)
            for callback in (self.check_for_changes, self._update_gallery)
        ]
        for watcher in self._watchers:
            watcher.start()

    def close(self) -> None:
        """Cancel all tasks, wait for the threads, and delete the previews."""
        self._closed.set()
        self.cancel_tasks(get_args(TaskKind))
        for watcher in self._watchers:
            watcher.join()
        for executor in self._executors.values():
            executor.shutdown()
        self.frame_renderer.close()
        self._preview_directory.remove()

    def summarize(self) -> JsonObject:
        """Return the response of GET state."""
        batch = list(self._render_batch)
        finished_count = sum(task.is_finished for task in batch)
        batch_progress = {"finishedCount": finished_count, "totalCount": len(batch)}
        files = [file.summarize() for file in self.files]
        revisions = [file["ready"] and file["revision"] for file in files]
        gallery_hash = hash((*revisions, self.gallery.version))
        return {
            "files": files,
            "undoLabel": self.history.undo_label,
            "redoLabel": self.history.redo_label,
            "galleryVersion": gallery_hash.to_bytes(8, signed=True).hex(),
            "batch": batch_progress if finished_count < len(batch) else None,
            "finishesRun": self.finishes_run,
            "finished": self.finished.is_set(),
        }

    def start_preview(self, file: ReviewFile) -> None:
        """Start writing the preview of `file`, unless that is done or in progress.

        A preview costs as much as a render, so those of other files are cancelled.
        """
        with self._task_lock:
            previous_task = file.tasks.get("preview")
            if file.get_preview_path() or (previous_task and not previous_task.is_cancelled):
                return
            self.cancel_tasks({"preview"})
            path = self._preview_directory.path / f"{file.index}.mp4"
            self._start_task_after_open(file, "preview", partial(file.create_preview, path))

    def start_render(self, file: ReviewFile, verify: bool = False) -> None:
        """Queue a render of `file`, followed by a verification if `verify` is set."""
        with self._task_lock:
            if (previous_task := file.tasks.get("render")) and not previous_task.is_finished:
                raise UsageError(f"{file.name} is already being rendered")
            self._enqueue_renders([file], verify)

    def start_render_all(self) -> None:
        """Queue a render of every file. Those in progress restart, as their plans may be stale."""
        with self._task_lock:
            self.cancel_tasks({"render"})
            tasks = self._enqueue_renders(self.files, verify=False)
            if self.finishes_run:
                self._executors["render"].submit(self._finish_run, tasks)

    def cancel_tasks(self, kinds: Collection[TaskKind]) -> None:
        """Cancel the unfinished tasks of these `kinds` in every file."""
        with self._task_lock:
            for file in self.files:
                file.cancel_tasks(kinds)

    def check_for_changes(self) -> None:
        """Reopen each file whose source has changed, and refresh the others."""
        for file in self.files:
            if self._closed.is_set() or not file.tasks["open"].is_finished:
                continue
            if file.editor.has_source_changed() and not file.editor.job.rejection_reason:
                logger.info("%s: changed on disk, reopening it", file.editor.job.source)
                self._start_task(file, "open", file.open)
            elif file.editor.is_loaded:
                file.refresh()

    def _start_task(
        self, file: ReviewFile, kind: TaskKind, operation: Callable[[Task], object]
    ) -> Task:
        task = Task()
        with self._task_lock:
            if self._closed.is_set():
                task.cancel()
            file.register_task(kind, task)
            self._executors[kind].submit(task.run, operation)
        return task

    def _start_task_after_open(
        self, file: ReviewFile, kind: TaskKind, operation: Callable[[Task], object]
    ) -> Task:
        """Start a task that waits until `file` is open, and does nothing if opening fails."""

        def run_after_open(task: Task) -> None:
            while not (open_task := file.tasks["open"]).wait(self._poll_interval_seconds):
                task.raise_if_cancelled()
            task.raise_if_cancelled()
            if not open_task.error:
                operation(task)

        return self._start_task(file, kind, run_after_open)

    def _enqueue_renders(self, files: list[ReviewFile], verify: bool) -> list[Task]:
        def render_file(file: ReviewFile, task: Task) -> None:
            (file.output.verify if verify else file.output.render)(task.report_progress)

        is_batch_finished = all(task.is_finished for task in self._render_batch)
        tasks = [
            self._start_task_after_open(file, "render", partial(render_file, file))
            for file in files
        ]
        self._render_batch = tasks if is_batch_finished else self._render_batch + tasks
        return tasks

    def _finish_run(self, tasks: list[Task]) -> None:
        if not any(task.is_cancelled for task in tasks):
            self.finished.set()

    def _run_periodically(self, callback: Callable[[], None]) -> None:
        while not self._closed.wait(self._poll_interval_seconds):
            callback()

    def _update_gallery(self) -> None:
        try:
            self.gallery.update_groups(self._closed)
        except Exception:  # of any type: grouping is optional, and the cards still list everyone
            logger.debug("cross-file grouping failed", exc_info=True)


def _make_display_names(sources: list[Path]) -> list[str]:
    """Return `sources` relative to their common directory."""
    paths = [source.absolute() for source in sources]
    try:
        common_directory = os.path.commonpath([path.parent for path in paths])
    except ValueError:  # they are on different drives
        return list(map(str, paths))
    return [str(path.relative_to(common_directory)) for path in paths]
