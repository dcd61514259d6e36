"""The state of one file under review: its cancellable tasks and its summary for the page."""

import logging
from collections.abc import Callable, Collection
from pathlib import Path
from threading import Event
from typing import Literal

from blurguard.errors import BlurGuardError, Cancelled, describe_failure
from blurguard.media.auxiliary_video import write_preview
from blurguard.media.video import Video
from blurguard.plan.schema import Person
from blurguard.progress import STAGE_LABELS, FractionCallback, Progress, Stage
from blurguard.review.editor import OpenSource, PlanEditor, Snapshot
from blurguard.review.images import ThumbnailCache
from blurguard.review.output import ReviewOutput
from blurguard.review.serialization import JsonObject, is_featured, serialize_people

logger = logging.getLogger(__name__)

# "track" and "frame" tasks run inside a request; the others run on the session's executors.
TaskKind = Literal["open", "preview", "render", "track", "frame"]

RENDER_OPTION_NAMES = "style", "cover", "only_subjects"


def get_stage_label(stage: Stage) -> str:
    """Return the text that the page shows during the pipeline stage `stage`."""
    return STAGE_LABELS[stage].capitalize()


class Task:
    """Progress and outcome of one operation. Cancellation takes effect at its next report."""

    def __init__(self) -> None:
        self.label = "Waiting"
        self.fraction: float = 0
        self.error: str | None = None  # final once `is_finished`
        self.is_cancelled = False
        self._finished = Event()

    @property
    def is_finished(self) -> bool:
        return self._finished.is_set()

    def finish(self) -> None:
        self._finished.set()

    def wait(self, timeout_seconds: float) -> bool:
        """Block for at most `timeout_seconds`, and return whether the task has finished."""
        return self._finished.wait(timeout_seconds)

    def cancel(self) -> None:
        """Request cancellation, unless the task has finished."""
        if not self.is_finished:
            self.is_cancelled = True

    def raise_if_cancelled(self) -> None:
        if self.is_cancelled:
            raise Cancelled

    def make_reporter(self, label: str) -> FractionCallback:
        """Return a callback that shows a fraction under `label`, or raises `Cancelled`."""

        def report_fraction(fraction: float) -> None:
            self.raise_if_cancelled()
            self.label, self.fraction = label, fraction

        return report_fraction

    def report_progress(self, progress: Progress) -> None:
        """Show the pipeline's `progress`, or raise `Cancelled`."""
        self.make_reporter(get_stage_label(progress.stage))(progress.fraction)

    def run(self, operation: Callable[["Task"], object]) -> None:
        """Call `operation` with this task, record any error, and finish."""
        try:
            self.raise_if_cancelled()
            operation(self)
        except Cancelled:
            logger.debug("task cancelled at %r", self.label)
        except Exception as error:  # of any type: unreported, the page would wait indefinitely
            logger.debug("task failed at %r", self.label, exc_info=True)
            self.error = describe_failure(error)
        self.finish()


class ReviewFile:
    """One source with its editor, output, caches and tasks.

    Requests read it while background tasks change it. Each method therefore works from a single
    `Snapshot`, and each cache is keyed by the source or the revision that it was built from.
    """

    def __init__(
        self, index: int, name: str, editor: PlanEditor, thumbnail_batch_size: int
    ) -> None:
        self.index = index
        self.name = name
        self.editor = editor
        self.output = ReviewOutput(editor)
        self.thumbnails = ThumbnailCache(thumbnail_batch_size)
        self.tasks: dict[TaskKind, Task] = {}  # the latest of each kind
        self._preview: tuple[OpenSource, Path] | None = None
        self._refresh_error: str | None = None  # why the plan or the output cannot be read
        self._cached_people: tuple[int, list[JsonObject]] = 0, []  # with their revision

    def register_task(self, kind: TaskKind, task: Task) -> None:
        """Make `task` the task of this `kind` that the page shows and can cancel."""
        self.tasks[kind] = task

    def cancel_tasks(self, kinds: Collection[TaskKind]) -> None:
        for kind in kinds:
            if task := self.tasks.get(kind):
                task.cancel()

    def open(self, task: Task) -> None:
        """Load the source, its plan and the first thumbnails, or reload them after a change."""
        if self.editor.job.rejection_reason:
            raise BlurGuardError(self.editor.job.rejection_reason)
        self._refresh_error = None
        self.output.discard_verification()
        if stale_preview_task := self.tasks.pop("preview", None):
            stale_preview_task.cancel()
        try:
            self.editor.load(task.make_reporter(get_stage_label("analyze")))
        except BlurGuardError:
            if not self.editor.is_loaded:
                raise
            return  # only the plan is unreadable, which `refresh` reports until it is repaired
        if snapshot := self.editor.snapshot:
            people = self.list_featured_people(snapshot)
            self.thumbnails.prefetch(snapshot, people, task.make_reporter("Choosing pictures"))

    def refresh(self) -> None:
        """Pick up external changes to the plan and the output. The summary shows any error."""
        try:
            self.output.update_status()
            self._refresh_error = None
        except Exception as error:  # of any type: the watcher thread must survive it
            if not self.editor.has_source_changed():  # which is no failure: it will be reopened
                self._refresh_error = describe_failure(error)

    def create_preview(self, path: Path, task: Task) -> None:
        """Write the video that the page plays to `path`. A photo needs none."""
        snapshot = self.editor.refresh()
        if isinstance(video := snapshot.source.media, Video):
            on_progress = task.make_reporter("Preparing the player")
            write_preview(video, path, snapshot.plan.source.start, on_progress)
            self._preview = snapshot.source, path

    def get_preview_path(self) -> Path | None:
        """Return the preview of the source now on disk, or None if it has not been written."""
        preview, snapshot = self._preview, self.editor.get_valid_snapshot()
        return preview[1] if preview and snapshot and preview[0] is snapshot.source else None

    def get_ready_snapshot(self) -> Snapshot | None:
        """Return the snapshot if the file is ready for requests, or else None.

        A file stops being ready as soon as its source changes, before the watcher notices.
        """
        open_task = self.tasks["open"]
        if not open_task.is_finished or open_task.error or self._refresh_error:
            return None
        return self.editor.get_valid_snapshot()

    def serialize_people(self, snapshot: Snapshot) -> list[JsonObject]:
        """Return the serialized people of `snapshot`, cached for the latest revision."""
        revision, people = self._cached_people
        if revision != snapshot.revision:
            people = serialize_people(snapshot.plan)
            self._cached_people = snapshot.revision, people
        return people

    def list_featured_people(self, snapshot: Snapshot) -> list[Person]:
        """Return the people of `snapshot` that the page lists apart from the hidden crowd."""
        pairs = zip(snapshot.plan.people, self.serialize_people(snapshot), strict=True)
        return [person for person, serialized in pairs if is_featured(serialized)]

    def summarize(self) -> JsonObject:
        """Return this file's entry in the response of GET state."""
        # The tasks are read first, so that a task reported as finished has its results reported.
        tasks = dict(self.tasks)
        running_tasks = {
            kind: {"label": task.label, "fraction": task.fraction}
            for kind, task in tasks.items()
            if not task.is_finished
        }
        snapshot = self.get_ready_snapshot()
        latest_snapshot = snapshot or self.editor.snapshot
        people = self.serialize_people(snapshot) if snapshot else []
        status, error = self._get_status(snapshot, tasks)
        return {
            "index": self.index,
            "name": self.name,
            "ready": snapshot is not None,
            "revision": latest_snapshot.revision if latest_snapshot else 0,
            "status": status,
            "error": error,
            "output": str(self.editor.job.output),
            "notices": self._list_notices(latest_snapshot),
            "needsReviewCount": sum(bool(person["doubt"] or person["unsure"]) for person in people),
            "visibleCount": sum(person["visible"] for person in people),
            "hiddenCount": sum(
                person["kind"] == "face" and not person["visible"] for person in people
            ),
            "clearAreaCount": sum(person["kind"] == "clear" for person in people),
            "renderOptions": snapshot
            and {name: getattr(snapshot.settings, name) for name in RENDER_OPTION_NAMES},
            "tasks": running_tasks,
            "playable": self.get_preview_path() is not None,
            "previewError": tasks["preview"].error if "preview" in tasks else None,
            "verification": latest_snapshot and self._summarize_verification(latest_snapshot),
        }

    def _get_status(
        self, snapshot: Snapshot | None, tasks: dict[TaskKind, Task]
    ) -> tuple[str, str | None]:
        """Return the status name and, if that is "failed", the error message."""
        status, output_error = self.output.get_status(snapshot) if snapshot else ("opening", None)
        error = tasks["open"].error or self._refresh_error or output_error
        # An up-to-date output supersedes a failed render, but not a failed verification.
        render_task = tasks.get("render")
        if render_task and (status != "rendered" or render_task.label == get_stage_label("verify")):
            error = error or render_task.error
        return "failed" if error else status, error

    def _list_notices(self, snapshot: Snapshot | None) -> list[str]:
        notices = self.output.notices or (snapshot.plan.notices if snapshot else [])
        return [*notices, *self.output.list_withdrawal_notices()]

    def _summarize_verification(self, snapshot: Snapshot) -> JsonObject | None:
        verification = self.output.verification
        if verification is None:
            return None
        return {
            "isCurrent": verification.version == self.output.get_version(snapshot),
            "remainingCount": len(verification.get_remaining_findings()),
            "key": verification.key,
        }
