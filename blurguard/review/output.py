"""One file's output: rendering it, verifying it, and tracking whether it is up to date."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from threading import Lock
from typing import Literal, NamedTuple

from blurguard.errors import OutputError, describe_cause
from blurguard.pipeline.outputs import Batch
from blurguard.pipeline.render import (
    RenderJob,
    check_encoder,
    is_up_to_date,
    prepare_render,
    render_job,
)
from blurguard.pipeline.result import Result
from blurguard.pipeline.source import check_source_hash
from blurguard.pipeline.verify import Finding, hide_findings, verify
from blurguard.pipeline.withdrawal import Withdrawer, delete_expired_outputs, describe_withdrawal
from blurguard.plan.plan import Plan
from blurguard.progress import ProgressCallback
from blurguard.review.editor import (
    FileSignature,
    PlanEditor,
    Snapshot,
    UndoCallback,
    get_file_signature,
)


class OutputStatus(NamedTuple):
    name: Literal["not rendered", "rendered", "out of date", "comparing", "blocked"]
    error: str | None = None  # if blocked: why the existing file may not be replaced


class OutputVersion(NamedTuple):
    """The cache key of a status or a verification."""

    revision: int  # of the snapshot; 0 matches none
    signature: FileSignature  # of the output file


@dataclass(frozen=True)
class Verification:
    version: OutputVersion
    findings: list[Finding]
    hidden_indexes: set[int] = field(default_factory=set)  # findings that the user has hidden

    @property
    def key(self) -> str:
        """Identifies this verification in requests."""
        return str(self.version)

    def get_remaining_findings(self) -> dict[int, Finding]:
        """Return the findings that the user has not hidden, by index."""
        return {
            index: finding
            for index, finding in enumerate(self.findings)
            if index not in self.hidden_indexes
        }


class ReviewOutput:
    """The output file of `editor`, and what this session's renders did to it."""

    def __init__(self, editor: PlanEditor) -> None:
        self.verification: Verification | None = None
        self.was_written = False
        self.notices: list[str] = []
        self.dropped_streams: list[str] = []
        self._withdrawn_to: dict[Path, Path] = {}  # as in `Result`
        self._editor = editor
        self._cached_status: tuple[OutputVersion, OutputStatus] | None = None
        self._cached_job: tuple[object, RenderJob] | None = None
        self._status_lock = Lock()  # the watcher and the render thread both update the status

    def get_version(self, snapshot: Snapshot) -> OutputVersion:
        """Return the version of the output file now on disk, paired with `snapshot`."""
        return OutputVersion(snapshot.revision, get_file_signature(self._editor.job.output))

    def get_status(self, snapshot: Snapshot) -> OutputStatus:
        """Return the status for `snapshot` at once: "comparing" until `update_status` has run."""
        cached, version = self._cached_status, self.get_version(snapshot)
        if version.signature is None:
            return OutputStatus("not rendered")
        return cached[1] if cached and cached[0] == version else OutputStatus("comparing")

    def update_status(self) -> Snapshot:
        """Compare the output file with the current snapshot, and return that snapshot.

        This hashes the source and the output if either of them, or the settings, have changed.
        """
        with self._status_lock:
            snapshot = self._editor.refresh()
            version = self.get_version(snapshot)
            is_cached = self._cached_status and self._cached_status[0] == version
            if version.signature is not None and not is_cached:
                try:
                    self._cached_status = version, self._compute_status(snapshot, version)
                except OSError:
                    if self.get_version(snapshot) == version:  # else it was deleted or replaced
                        raise
            return snapshot

    def _compute_status(self, snapshot: Snapshot, version: OutputVersion) -> OutputStatus:
        key = version.signature, snapshot.settings, snapshot.source.sha256
        if not self._cached_job or self._cached_job[0] != key:
            try:
                self._cached_job = key, self._prepare_render(snapshot)
            except OutputError as error:
                return OutputStatus("blocked", describe_cause(error))
        is_current = is_up_to_date(self._cached_job[1], snapshot.plan)
        return OutputStatus("rendered" if is_current else "out of date")

    def _prepare_render(self, snapshot: Snapshot) -> RenderJob:
        job = self._editor.job
        batch = Batch(job.batch.inputs)  # a new id, since a directory listing ages in a session
        return prepare_render(replace(job, batch=batch), snapshot.settings)

    def render(self, on_progress: ProgressCallback | None) -> None:
        """Render the current snapshot, unless the output is up to date."""
        snapshot = self._editor.refresh()
        plan_path = self._editor.plan_path  # receives the faces that a thorough render hides
        job = self._prepare_render(snapshot)
        check_source_hash(snapshot.plan, job.source, job.sha256)
        check_encoder(job)
        delete_expired_outputs()
        withdrawer = Withdrawer(job.paths, job.settings)
        try:
            result = render_job(job, snapshot.plan, withdrawer, on_progress, plan_path=plan_path)
        finally:
            self._withdrawn_to = self._withdrawn_to | withdrawer.withdrawn_to
        if result.status == "done":
            self.notices, self.dropped_streams = result.notices, result.dropped
            self.was_written = True
        self.update_status()

    def list_withdrawal_notices(self) -> list[str]:
        """Return a sentence about each output that this session's renders withdrew."""
        return [describe_withdrawal(*paths) for paths in self._withdrawn_to.items()]

    def extend_result(self, result: Result) -> Result:
        """Return `result` with what this session's renders wrote and withdrew, for the summary."""
        result = replace(result, withdrawn_to=self._withdrawn_to | result.withdrawn_to)
        if self.was_written and result.status == "skipped":
            return replace(
                result, status="done", notices=self.notices, dropped=self.dropped_streams
            )
        return result

    def verify(self, on_progress: ProgressCallback | None) -> None:
        """Render if necessary, then search the output for faces and set `verification`."""
        self.discard_verification()
        self.render(on_progress)
        snapshot = self.update_status()
        version = self.get_version(snapshot)
        if self.get_status(snapshot).name != "rendered":  # the plan was edited during the render
            version = version._replace(revision=0)
        output_path = self._editor.job.output
        findings = verify(output_path, snapshot.plan.clone(), snapshot.settings, on_progress)
        self.verification = Verification(version, findings)

    def discard_verification(self) -> None:
        self.verification = None

    def hide_finding(self, verification: Verification, index: int) -> UndoCallback:
        """Hide the face of finding `index` in the plan, and return the callback that reverts it."""
        finding = verification.findings[index]

        def hide_face(plan: Plan) -> None:
            if finding.person is None:
                hide_findings(plan, [finding])
            plan.hide(finding.person or plan.people[-1].id)

        undo_edit = self._editor.edit(hide_face)
        verification.hidden_indexes.add(index)

        def restore_finding() -> None:
            undo_edit()
            verification.hidden_indexes.discard(index)

        return restore_finding
