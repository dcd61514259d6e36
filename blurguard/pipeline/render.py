"""Rendering a plan: skip a current output, withdraw stale ones, encode, audit and publish."""

import logging
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING

from blurguard.errors import BlurGuardError, OutputError
from blurguard.media import formats
from blurguard.media.encoder_selection import EncodeOptions
from blurguard.media.frame import Frames
from blurguard.media.segments import is_segmentable
from blurguard.media.source import hash_source, open_media
from blurguard.media.video import Video
from blurguard.media.writer import VideoJob, WriteResult, check_video_writable, write_video
from blurguard.pipeline.coverage import Coverage
from blurguard.pipeline.decisions import (
    Decisions,
    StaleDecisions,
    commit_decisions,
    resolve_decisions,
)
from blurguard.pipeline.output_records import (
    OutputRecord,
    check_output_replaceable,
    get_recorded_settings,
    list_output_records,
    load_coverage,
    save_output_record,
)
from blurguard.pipeline.outputs import Job, check_output_suffix, create_job
from blurguard.pipeline.render_options import (
    compute_render_options_key,
    create_renderer,
    wrap_alpha_redaction,
)
from blurguard.pipeline.result import Result, StageTimer, add_plan_summary
from blurguard.pipeline.segments import open_segment_encoder
from blurguard.pipeline.source import check_source_format, check_source_hash
from blurguard.pipeline.withdrawal import Withdrawer, delete_expired_outputs, describe_withdrawal
from blurguard.plan.plan import Plan
from blurguard.progress import FractionCallback, ProgressCallback, make_stage_reporter
from blurguard.rendering.renderer import PlanRenderer
from blurguard.rendering.styles import load_sticker_pyramid
from blurguard.runtime.tuning import release_freed_memory
from blurguard.settings import PathLike, Settings
from blurguard.utils.arguments import check_argument_types
from blurguard.utils.directories import compute_key
from blurguard.utils.filesystem import (
    hash_file,
    is_file,
    is_same_file,
    remove_stale_partial_files,
    resolve_path,
    write_atomically,
)

if TYPE_CHECKING:
    from blurguard.media.photo import Photo

logger = logging.getLogger(__name__)

MAX_AUDIT_RETRIES = 3
MAX_STALE_RETRIES = 3  # after the corrections changed during a render

FrameObserver = Callable[[Frames], Frames]  # passes the frames on unchanged


@dataclass(frozen=True)
class RenderJob:
    """An opened source, and an output path that may be written. See `prepare_render`."""

    paths: Job
    settings: Settings
    media: "Video | Photo"
    sha256: str  # of the source
    existing_record: OutputRecord | None  # of the file at `output`, if made from this source
    started_ns: int  # Unix time

    @property
    def source(self) -> Path:
        return self.paths.source

    @property
    def output(self) -> Path:
        return self.paths.output


@dataclass(frozen=True)
class _EncodedOutput:
    """What one encoding pass wrote."""

    plan: Plan
    dropped: list[str]
    copied_frames: int
    notices: list[str]
    had_prepass: bool


@check_argument_types
def render(
    plan: Plan,
    dst: PathLike | None = None,
    settings: Settings | None = None,
    progress: ProgressCallback | None = None,
    *,
    src: PathLike | None = None,
) -> Result:
    """Write the video or photo that `plan` describes, and return its `Result`.

    `dst` is the output file or its directory; by default the output goes beside the source.
    Pass `src` if the source has moved since the analysis.
    """
    settings = settings or Settings()
    source = Path(src or plan.source.path)
    paths = create_job(source, None if dst is None else Path(dst), settings.codec)
    job = prepare_render(paths, settings)
    check_source_hash(plan, source, job.sha256)
    check_encoder(job)
    delete_expired_outputs()
    withdrawer = Withdrawer(paths, settings)
    try:
        return render_job(job, plan, withdrawer, progress)
    except BaseException as error:
        notes = [describe_withdrawal(*moved) for moved in withdrawer.withdrawn_to.items()]
        if notes and isinstance(error, BlurGuardError):
            error.args = ("; ".join([str(error), *notes]),)
        else:
            for note in notes:
                error.add_note(note)
        raise


def prepare_render(paths: Job, settings: Settings) -> RenderJob:
    """Open and hash the source, check that the output may be written, and return the job."""
    source, output, started_ns = paths.source, paths.output, time.time_ns()
    media = open_media(source)
    check_output_suffix(source, output)
    sha256 = hash_source(source)
    existing_record = check_output_replaceable(source, sha256, output, settings.overwrite)
    return RenderJob(paths, settings, media, sha256, existing_record, started_ns)


def check_encoder(job: RenderJob) -> None:
    """Raise `BlurGuardError` unless the source of `job` can be encoded in its output's format."""
    suffix = job.output.suffix.lower()
    if isinstance(job.media, Video):
        check_video_writable(job.media, formats.MUXERS[suffix], _build_encode_options(job.settings))
    else:
        job.media.check_writable(formats.PHOTO_FORMATS[suffix])


def check_stickers(settings: Settings, plan: Plan | None = None) -> None:
    """Raise `UsageError` if the sticker of `settings`, or of a person in `plan`, is unreadable."""
    people = plan.people if plan else []
    stickers = {settings.sticker, *(person.sticker for person in people if person.hidden)}
    for sticker in filter(None, stickers):
        load_sticker_pyramid(str(sticker))


def is_up_to_date(job: RenderJob, plan: Plan) -> bool:
    """Return whether the output of `job` was already rendered from `plan` with its settings."""
    record = job.existing_record
    return record is not None and record.recipe == _compute_recipe(job, plan)


def render_job(
    job: RenderJob,
    plan: Plan,
    withdrawer: Withdrawer,
    progress: ProgressCallback | None = None,
    *,
    plan_path: Path | None = None,
    observe_frames: FrameObserver = lambda frames: frames,
) -> Result:
    """Render `plan` with the stored corrections, unless the output is up to date.

    If the corrections change meanwhile, it renders again with the new ones. `plan` is not
    modified: the masks that `thorough` adds are saved to `plan_path`. `withdrawer` tells the caller
    what was withdrawn even if the render fails. `observe_frames` sees the video frames that this
    process decodes for the first encoding pass, before redaction.
    """
    check_source_format(plan, job.media)
    decisions = resolve_decisions(plan, job.source, job.settings)
    retry_count = 0
    while True:
        attempt = _RenderAttempt(job, decisions, withdrawer, progress, plan_path)
        try:
            return attempt.run(observe_frames if retry_count == 0 else lambda frames: frames)
        except StaleDecisions as error:
            if retry_count == MAX_STALE_RETRIES:
                raise
            logger.info("%s: rendering again, because its corrections changed", job.source)
            decisions, retry_count = error.decisions, retry_count + 1
            job = replace(job, existing_record=_check_replaceable(job))


def _check_replaceable(job: RenderJob) -> OutputRecord | None:
    return check_output_replaceable(job.source, job.sha256, job.output, job.settings.overwrite)


def _compute_recipe(job: RenderJob, plan: Plan) -> str:
    """Return a key of everything that determines the content of the output of `job`."""
    settings = job.settings
    options_key = compute_render_options_key(plan, settings), settings.thorough
    header = plan.model_dump(exclude={"source": {"path"}, "people": True, "stamp": True})
    encode_options = vars(_build_encode_options(settings))
    coverage_key = Coverage(plan, settings).key
    return compute_key(version("blurguard"), header, coverage_key, options_key, encode_options)


def _build_encode_options(settings: Settings) -> EncodeOptions:
    return EncodeOptions(
        settings.codec, settings.quality, settings.hardware_encoder, settings.reencode
    )


class _RenderAttempt:
    """Renders one version of the user's `decisions`. See `render_job` for the other arguments."""

    def __init__(
        self,
        job: RenderJob,
        decisions: Decisions,
        withdrawer: Withdrawer,
        progress: ProgressCallback | None,
        plan_path: Path | None,
    ) -> None:
        self._job = replace(job, settings=decisions.settings)
        self._decisions, self._withdrawer = decisions, withdrawer
        self._progress, self._plan_path = progress, plan_path
        self._timer = StageTimer()

    def run(self, observe_frames: FrameObserver) -> Result:
        """Return the `Result`. Raises `StaleDecisions`, and publishes nothing, if they change."""
        job, plan = self._job, self._decisions.plan
        check_stickers(job.settings, plan)
        remove_stale_partial_files(job.output)
        self._withdraw_stale_outputs(plan)  # before encoding, which may fail or be killed
        if job.existing_record and is_up_to_date(job, plan) and is_file(job.output):
            logger.info("%s: skipped, because %s is up to date", job.source, job.output)
            with commit_decisions(self._decisions):
                self._check_no_later_output(job.existing_record.recipe, plan)
            result = Result(job.source, "skipped", notices=job.existing_record.notices)
        else:
            encoded = self._publish(observe_frames)
            plan = encoded.plan
            result = Result(
                job.source,
                "done",
                copied_frames=encoded.copied_frames,
                dropped=encoded.dropped,
                notices=encoded.notices,
            )
        result = replace(
            result,
            output=job.output,
            plan=self._plan_path,
            notices=self._decisions.notices + result.notices + self._withdrawer.notices,
            seconds=self._timer.seconds,
            withdrawn_to=self._withdrawer.withdrawn_to,
        )
        return add_plan_summary(result, plan)

    def _withdraw_stale_outputs(self, plan: Plan) -> None:
        self._withdrawer.withdraw_stale_outputs(Coverage(plan, self._job.settings))

    def _publish(self, observe_frames: FrameObserver) -> _EncodedOutput:
        """Encode to a temporary file, which atomically becomes the output if every check passes."""
        job = self._job
        with ExitStack() as lock_scope:
            with write_atomically(job.output) as partial_path:
                encoded = self._encode_and_audit(partial_path, observe_frames)
                if not job.settings.overwrite:  # another program may have written to the path
                    _check_replaceable(job)
                record = _build_output_record(job, encoded, partial_path)
                # The store stays locked until after the rename that ends this block.
                lock_scope.enter_context(commit_decisions(self._decisions))
                self._check_no_later_output(record.recipe, encoded.plan)
                save_output_record(record, encoded.plan)
            try:
                lock_scope.close()  # writes the store
                self._withdrawer.discard_replaced_output()
                self._withdraw_stale_outputs(encoded.plan)  # a concurrent run may have added one
            except OutputError as error:
                raise OutputError(f"its output {job.output} was written, but {error}") from error
        return encoded

    def _encode_and_audit(self, path: Path, observe_frames: FrameObserver) -> _EncodedOutput:
        job = self._job
        try:
            with self._timer.measure("render"):
                encoded = _encode(job, self._decisions.plan, path, self._progress, observe_frames)
            if job.settings.thorough:
                encoded = self._audit_output(encoded, path)
        except BlurGuardError:
            job.media.file_monitor.check_unchanged(job.sha256)  # a change is the root cause
            raise
        job.media.file_monitor.check_unchanged(job.sha256)
        return encoded

    def _check_no_later_output(self, recipe: str, plan: Plan) -> None:
        """Raise `OutputError` if a later run's output conflicts with that of `recipe` and `plan`.

        Options such as `everyone` are not in the correction store, so only its record shows them.
        """
        job = self._job
        for record in list_output_records(job.sha256):
            path = Path(record.output)
            is_later = job.started_ns < record.started_ns <= time.time_ns()
            if not is_later or record.recipe == recipe or not is_file(path):
                continue
            required = load_coverage(record, None)
            hides_less = required and not Coverage(plan, job.settings).includes(required)
            if is_same_file(path, job.output) or (
                hides_less and self._withdrawer.is_searched(path, record)
            ):
                raise OutputError(f"is superseded by a later run, which has written {path}")

    def _audit_output(self, encoded: _EncodedOutput, path: Path) -> _EncodedOutput:
        """Mask the faces that are exposed at `path` and encode again, until none is detected."""
        from blurguard.pipeline.verify import Finding, find_exposed_faces, hide_findings

        job = self._job
        on_fraction = make_stage_reporter(self._progress, job.source, "verify")
        plan = encoded.plan.clone()
        findings: list[Finding] = []
        for retry_count in range(MAX_AUDIT_RETRIES + 1):
            masked = [] if encoded.had_prepass else findings  # a prepass can alter any frame
            with self._timer.measure("verify"):
                media = type(job.media)(path)
                findings = find_exposed_faces(media, plan, job.settings, on_fraction, masked)
            if not findings or retry_count == MAX_AUDIT_RETRIES:
                break
            logger.info("%s: encoding again, to mask %d exposed faces", job.source, len(findings))
            hide_findings(plan, findings)
            self._withdraw_stale_outputs(plan)
            if self._plan_path:
                plan.clone().save(self._plan_path)
            with self._timer.measure("render"):
                encoded = _encode(job, plan, path, self._progress)
        if findings:
            raise OutputError(f"a face still shows at {findings[0].start:.1f} s: run `review`")
        return encoded


def _build_output_record(job: RenderJob, encoded: _EncodedOutput, path: Path) -> OutputRecord:
    """Return the record of the file at `path`, which is about to become the output of `job`."""
    return OutputRecord(
        source=str(resolve_path(job.source)),
        sha256=job.sha256,
        output=str(resolve_path(job.output.parent) / job.output.name),
        output_sha256=hash_file(path),
        output_size=path.stat().st_size,
        in_output_directory=job.paths.output_directory is not None,
        recipe=_compute_recipe(job, encoded.plan),
        coverage=Coverage(encoded.plan, job.settings).key,
        settings=get_recorded_settings(job.settings),
        started_ns=job.started_ns,
        notices=encoded.notices,
    )


def _encode(
    job: RenderJob,
    plan: Plan,
    path: Path,
    progress: ProgressCallback | None,
    observe_frames: FrameObserver = lambda frames: frames,
) -> _EncodedOutput:
    """Write the redacted media to `path`, in the format of the job's output suffix."""
    media = job.media
    on_fraction = make_stage_reporter(progress, job.source, "render")
    on_prepass_fraction = make_stage_reporter(progress, job.source, "survey")
    with closing(create_renderer(media, plan, job.settings, on_prepass_fraction)) as renderer:
        if isinstance(media, Video):
            written = _encode_video(job, media, renderer, observe_frames, path, on_fraction)
        else:
            image_format = formats.PHOTO_FORMATS[job.output.suffix.lower()]
            redact = wrap_alpha_redaction(renderer, media)
            written = WriteResult(media.write(path, image_format, redact, job.settings.quality))
            on_fraction(1)
    notices = renderer.notices + written.notices
    return _EncodedOutput(
        plan, written.dropped, written.copied_frames, notices, renderer.has_prepass
    )


def _encode_video(
    job: RenderJob,
    video: Video,
    renderer: PlanRenderer,
    observe_frames: FrameObserver,
    path: Path,
    on_fraction: FractionCallback,
) -> WriteResult:
    plan, redact = renderer.plan, wrap_alpha_redaction(renderer, video)
    open_encoder = None
    if renderer.has_prepass:  # no segments, because each one's renderer would repeat the prepass
        release_freed_memory()
    elif is_segmentable(video):
        key = _compute_recipe(job, plan)
        open_encoder = partial(open_segment_encoder, video, plan, key, job.settings)
    video_job = VideoJob(
        video,
        plan.source.frames,
        lambda frames: redact(observe_frames(frames)),
        renderer.modifies_range,
        on_fraction,
        open_segment_encoder=open_encoder,
    )
    muxer = formats.MUXERS[job.output.suffix.lower()]
    return write_video(video_job, path, muxer, _build_encode_options(job.settings))
