"""Scanning and encoding a long video in segments, in parallel.

Each finished segment is a checkpoint in the data directory, from which an interrupted run resumes.
"""

import logging
import pickle
import secrets
import shutil
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Executor
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from threading import Lock

import numpy as np

from blurguard.errors import MediaError, OutputError, describe_cause
from blurguard.media.frame import MediaSource
from blurguard.media.segments import (
    EncodeRequest,
    SegmentEncoder,
    SegmentIndex,
    build_segment_index,
    is_segmentable,
    write_encoded_segment,
)
from blurguard.media.video import Video
from blurguard.pipeline.models import load_known_people, load_model_bundle
from blurguard.pipeline.render_options import create_renderer, wrap_alpha_redaction
from blurguard.plan.plan import Plan
from blurguard.progress import FractionCallback
from blurguard.runtime.executors import count_task_slots, open_shared_executor
from blurguard.runtime.tasks import EventCallback, Task, iter_task_results, run_task
from blurguard.settings import PathLike, Settings
from blurguard.tracking.config import ModelBundle
from blurguard.tracking.sampling import ScanSegment
from blurguard.tracking.scan import Scan, scan_video
from blurguard.tracking.segments import SegmentResult, scan_segment
from blurguard.utils.checksums import matches_checksum, save_checksum
from blurguard.utils.directories import KEY_LENGTH, compute_key, get_data_directory
from blurguard.utils.filesystem import lock_partial_file, write_atomically

logger = logging.getLogger(__name__)


MAX_CHECKPOINT_AGE_SECONDS = 7 * 24 * 3600

CheckpointWriter = Callable[[Path, FractionCallback], None]  # picklable; writes to the path


@contextmanager
def open_checkpoint_directory(sha256: str, stage: str, key: str) -> Iterator[Path]:
    """Yield the locked checkpoint directory for `stage` of the source with hash `sha256`.

    `key` identifies the stage's inputs; the stage's checkpoints under other keys are deleted.
    The directory is deleted on success, and on a `MediaError`, which would recur on resuming.
    It is kept after any other exception.
    """
    directory = _get_checkpoint_root() / f"{sha256[:KEY_LENGTH]}-{stage}-{key}"
    with ExitStack() as stack:
        try:
            directory.parent.mkdir(mode=0o700, exist_ok=True)
            try:
                stack.enter_context(lock_partial_file(directory))
            except TimeoutError:  # a concurrent run has the same inputs
                directory = directory.with_name(f"{directory.name}-{secrets.token_hex(4)}")
                stack.enter_context(lock_partial_file(directory))
            delete_checkpoints(sha256, stage)
            directory.mkdir(exist_ok=True)
        except OSError as error:
            raise OutputError(f"{directory} cannot be written: {describe_cause(error)}") from error
        try:
            yield directory
        except MediaError:
            shutil.rmtree(directory, ignore_errors=True)
            raise
        shutil.rmtree(directory, ignore_errors=True)


def delete_checkpoints(sha256: str, stage: str = "") -> None:
    """Delete the checkpoints of source `sha256` for `stage` (default: all), and any expired ones.

    Directories that are locked by a run are skipped.
    """
    prefix = f"{sha256[:KEY_LENGTH]}-{stage}"
    for path in _get_checkpoint_root().glob("*"):
        with suppress(OSError):  # locked, or already deleted
            is_expired = time.time() - path.stat().st_mtime > MAX_CHECKPOINT_AGE_SECONDS
            if is_expired or path.name.startswith(prefix):
                directory = path.with_suffix("")  # a killed run may have left only its lock file
                with lock_partial_file(directory):
                    shutil.rmtree(directory)


def _get_checkpoint_root() -> Path:
    return get_data_directory() / "unfinished"


@dataclass(frozen=True)
class SegmentConfig:
    """Limits on segmented processing."""

    # Frame area summed over the workers, as a proxy for their memory. `--jobs` overrides it.
    max_concurrent_pixels: int = 4 * 4096 * 2160
    min_free_space_source_sizes: int = 4  # in the data directory, for the encoded segments
    mask_padding_seconds: float = 1.0  # upper bound on how long a mask outlasts its track


DEFAULT_SEGMENT_CONFIG = SegmentConfig()


def to_worker_settings(settings: Settings) -> Settings:
    """Return `settings` for a worker, which must start no workers of its own.

    For a cluster, paths are made absolute, because its workers have another working directory.
    """
    if settings.scheduler:
        keep, hide = _make_absolute(settings.keep), _make_absolute(settings.hide)
        settings = replace(settings, keep=keep, hide=hide)
    return replace(settings, jobs=1, scheduler=None)


def _make_absolute(references: Sequence[PathLike]) -> list[PathLike]:
    """A reference that is no existing path is the name of a cast member, and is left as it is."""
    return [
        Path(reference).absolute() if Path(reference).exists() else reference
        for reference in references
    ]


def scan_in_segments(
    media: MediaSource,
    sha256: str,
    key: str,
    models: ModelBundle,
    settings: Settings,
    on_fraction: FractionCallback,
    config: SegmentConfig = DEFAULT_SEGMENT_CONFIG,
) -> Scan:
    """Return the scan of `media`, made in segments if it can be split, or else in one pass.

    Checkpoints are stored under the source's `sha256`, which is empty for media that is no file,
    and under `key`, which must change with anything that changes the scan.
    """
    if sha256 and is_segmentable(media) and (index := build_segment_index(media)):
        try:
            with open_checkpoint_directory(sha256, "scan", key) as directory:
                scan_segments = partial(_iter_segment_results, media, directory, settings, config)
                scan = scan_video(media, models, on_fraction, index, scan_segments)
                media.file_monitor.check_unchanged(sha256)
        except MediaError as error:  # the single pass tells whether the file itself is damaged
            logger.info("%s: scanning in one pass, because a segment failed: %s", media.path, error)
        else:
            if scan.frame_count == len(index.frame_pts):
                return scan
            logger.info(
                "%s: scanning in one pass, because the segments decoded to %d of %d frames",
                media.path,
                scan.frame_count,
                len(index.frame_pts),
            )
    scan = scan_video(media, models, on_fraction)
    if sha256 and isinstance(media, Video):  # a photo is read only once, when it is opened
        media.file_monitor.check_unchanged(sha256)
    return scan


def _iter_segment_results(
    video: Video,
    directory: Path,
    settings: Settings,
    config: SegmentConfig,
    segments: list[ScanSegment],
    on_fraction: FractionCallback,
) -> Generator[SegmentResult, None, None]:
    write = partial(_write_scan_checkpoint, video.path.absolute(), to_worker_settings(settings))
    writers: dict[Path, CheckpointWriter] = {
        directory / compute_key(segment): partial(write, segment) for segment in segments
    }
    with closing(_iter_checkpoints(video, writers, settings, config, on_fraction)) as paths:
        for path in paths:
            yield pickle.loads(path.read_bytes())


def _write_scan_checkpoint(
    source: Path,
    settings: Settings,
    segment: ScanSegment,
    path: Path,
    on_fraction: FractionCallback,
) -> None:
    known_people = load_known_people(settings)
    models = load_model_bundle(settings, known_people.observer if known_people else None)
    result = scan_segment(Video(source), models, on_fraction, segment)
    with write_atomically(path) as partial_path:
        partial_path.write_bytes(pickle.dumps(result))


@contextmanager
def open_segment_encoder(
    video: Video,
    plan: Plan,
    key: str,
    settings: Settings,
    on_fraction: FractionCallback,
    config: SegmentConfig = DEFAULT_SEGMENT_CONFIG,
) -> Iterator[SegmentEncoder | None]:
    """Yield an encoder that renders `plan` segment by segment, or None if `video` needs one pass.

    Checkpoints are stored under `key`, which must change with anything that changes the frames.
    """
    index = _build_encoding_index(video, plan, settings, config)
    if not index:
        yield None
        return
    write = partial(_write_encode_checkpoint, video.path.absolute(), to_worker_settings(settings))

    def encode_segments(requests: list[EncodeRequest]) -> Generator[Path, None, None]:
        writers: dict[Path, CheckpointWriter] = {}
        segment_plans = _iter_segment_plans(plan, requests, config.mask_padding_seconds)
        for request, segment_plan in zip(requests, segment_plans, strict=True):
            name = compute_key(request.encoder_config, request.extradata, request.time_ranges)
            writers[directory / name] = partial(write, segment_plan, request)
        return _iter_checkpoints(video, writers, settings, config, on_fraction)

    with open_checkpoint_directory(plan.source.sha256, "render", key) as directory:
        yield SegmentEncoder(index, encode_segments)


def _build_encoding_index(
    video: Video, plan: Plan, settings: Settings, config: SegmentConfig
) -> SegmentIndex | None:
    required_bytes = config.min_free_space_source_sizes * video.path.stat().st_size
    if settings.hardware_encoder:
        reason = "a hardware encoder is selected"
    elif shutil.disk_usage(get_data_directory()).free < required_bytes:
        reason = f"the data directory has under {required_bytes} bytes free"
    elif not (index := build_segment_index(video)):
        reason = "it has no keyframe at which it can be split"
    elif len(index.frame_pts) != plan.source.frames:
        reason = f"it has {len(index.frame_pts)} packets for {plan.source.frames} frames"
    else:
        return index
    logger.info("%s: encoding in one pass, because %s", video.path, reason)
    return None


def _iter_segment_plans(
    plan: Plan, requests: list[EncodeRequest], padding_seconds: float
) -> Iterator[Plan]:
    """Yield a plan of the people near each request, as a long video's plan is slow to pickle."""
    endpoint_pts = (
        [keyframe[0] for track in person.tracks for keyframe in (track[0], track[-1])]
        for person in plan.people
    )
    bounds = [(min(pts, default=0), max(pts, default=0)) for pts in endpoint_pts]
    first_pts, last_pts = np.reshape(bounds, (-1, 2)).T
    padding = plan.source.to_pts_duration(padding_seconds)
    for request in requests:
        start, end = request.time_ranges[0].first_pts, request.time_ranges[-1].last_pts
        overlaps = (first_pts - padding <= end) & (last_pts + padding >= start)
        people = [plan.people[index] for index in np.flatnonzero(overlaps)]
        yield Plan(source=plan.source, cuts=plan.cuts, people=people)


def _write_encode_checkpoint(
    source: Path,
    settings: Settings,
    plan: Plan,
    request: EncodeRequest,
    path: Path,
    on_fraction: FractionCallback,
) -> None:
    video = Video(source)
    with closing(create_renderer(video, plan, settings)) as renderer:
        redact = wrap_alpha_redaction(renderer, video)
        write_encoded_segment(video, request, redact, path, on_fraction)


def _iter_checkpoints(
    video: Video,
    writers: dict[Path, CheckpointWriter],
    settings: Settings,
    config: SegmentConfig,
    on_fraction: FractionCallback,
) -> Generator[Path, None, None]:
    """Yield each path of `writers` once it is complete. Only missing or damaged ones are written.

    Raises `MediaError`, after which callers work in one pass, if one is damaged during this run.
    """
    missing = {
        path: partial(_write_with_checksum, write, path)
        for path, write in writers.items()
        if not _is_resumable(path)
    }
    concurrency = min(_choose_concurrency(video, settings, config), len(missing))
    if writers:
        logger.info(
            "%s: %d segments, %d resumed from checkpoints, %d at a time",
            video.path,
            len(writers),
            len(writers) - len(missing),
            concurrency,
        )
    fractions = [0.0] * len(missing)
    fractions_lock = Lock()

    def report_fraction(task_index: int, fraction: float | None) -> None:
        with fractions_lock:
            fractions[task_index] = max(min(fraction or 0, 1), fractions[task_index])
            on_fraction(1 - (len(missing) - sum(fractions)) / len(writers))

    with open_shared_executor(settings.scheduler, settings.jobs) as executor:
        tasks = [partial(_run_writer, executor, task, concurrency) for task in missing.values()]
        # With one at a time, no segment is processed while the caller consumes the previous one.
        thread_count = concurrency if concurrency > 1 else 0
        with closing(iter_task_results(tasks, report_fraction, thread_count)) as completions:
            for path in writers:
                if path in missing:
                    next(completions)
                if not path.exists():
                    raise OutputError("its workers must share this machine's BLURGUARD_HOME")
                if not matches_checksum(path):
                    raise MediaError(f"the checkpoint {path} does not match its checksum")
                yield path


def _is_resumable(path: Path) -> bool:
    is_intact = matches_checksum(path)
    if not is_intact and path.exists():
        logger.info("writing the checkpoint %s again: it does not match its checksum", path)
    return is_intact


def _write_with_checksum(
    write: CheckpointWriter, path: Path, on_fraction: FractionCallback
) -> None:
    write(path, on_fraction)
    save_checksum(path)


def _choose_concurrency(video: Video, settings: Settings, config: SegmentConfig) -> int:
    slot_count = count_task_slots(settings.scheduler, settings.jobs)
    if settings.scheduler or settings.jobs:
        return slot_count
    width, height = video.size
    return min(slot_count, max(config.max_concurrent_pixels // (width * height), 1))


def _run_writer(
    executor: Executor, task: Task[None], concurrency: int, on_event: EventCallback
) -> None:
    run_task(executor, task, on_event, concurrency)
    on_event(1)  # a cluster's workers report no progress
