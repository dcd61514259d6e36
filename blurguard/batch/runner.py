"""Processing a batch of files concurrently, on threads, worker processes or a cluster."""

import logging
import os
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from threading import Semaphore

from blurguard.batch.contact_sheet import save_contact_sheet
from blurguard.batch.discovery import discover_jobs
from blurguard.errors import describe_failure
from blurguard.media.segments import is_segmentable
from blurguard.media.source import open_media
from blurguard.pipeline.analyze import compute_analysis_key
from blurguard.pipeline.outputs import Job
from blurguard.pipeline.process import handle_failure, process_file
from blurguard.pipeline.render import check_stickers
from blurguard.pipeline.result import Result
from blurguard.pipeline.segments import to_worker_settings
from blurguard.pipeline.withdrawal import Withdrawer, delete_expired_outputs
from blurguard.progress import Progress, ProgressCallback
from blurguard.runtime.executors import (
    count_task_slots,
    get_default_worker_count,
    open_shared_executor,
)
from blurguard.runtime.tasks import EventCallback, iter_task_results, run_task
from blurguard.settings import PathLike, Settings
from blurguard.utils.arguments import check_argument_types
from blurguard.utils.directories import check_data_directory
from blurguard.utils.filesystem import is_file
from blurguard.utils.threads import get_core_count

logger = logging.getLogger(__name__)

JobProcessor = Callable[[Job, Settings, EventCallback], Result]


@dataclass(frozen=True)
class BatchConfig:
    """When a batch runs on worker processes instead of threads."""

    max_threaded_jobs: int = 2  # more threads would contend for the GIL
    max_threaded_input_bytes: int = 32 << 20  # finishes before processes repay their start-up
    max_concurrent_segmented_jobs: int = 3  # the parent process holds all their tracks


DEFAULT_BATCH_CONFIG = BatchConfig()


@check_argument_types
def process(
    src: PathLike | Sequence[PathLike],
    dst: PathLike | None = None,
    settings: Settings | None = None,
    progress: ProgressCallback | None = None,
) -> list[Result]:
    """Analyze and render the files and directories `src` into `dst`. Return a `Result` per file.

    A file that fails does not raise: its result holds the error. `progress` is called from worker
    threads, and an exception from it cancels the batch and is raised here.
    """
    settings = settings or Settings()
    inputs = [Path(src)] if isinstance(src, str | os.PathLike) else [Path(path) for path in src]
    jobs = discover_jobs(inputs, None if dst is None else Path(dst), settings.codec)
    return run_jobs(jobs, settings, progress)


def run_jobs(
    jobs: list[Job],
    settings: Settings,
    progress: ProgressCallback | None,
    config: BatchConfig = DEFAULT_BATCH_CONFIG,
) -> list[Result]:
    """Return the result of each of `jobs`, in order, and save the batch's contact sheet."""
    if not jobs:
        return []
    check_stickers(settings)

    def forward_progress(_job_index: int, update: Progress | None) -> None:
        if progress and update:
            progress(update)

    with open_shared_executor(settings.scheduler, settings.jobs) as executor:
        # A set-up error fails the batch once, instead of each file in turn.
        check_data_directory()
        if not settings.scheduler:
            compute_analysis_key(settings)  # loads the models
        delete_expired_outputs()
        concurrency = min(_choose_concurrency(settings, config), len(jobs))
        process_job: JobProcessor = process_file
        placement = "threads"
        if settings.scheduler or _needs_processes(jobs, concurrency, config):
            segmented_slots = Semaphore(config.max_concurrent_segmented_jobs)
            process_job = partial(_dispatch_job, executor, concurrency, segmented_slots)
            placement = type(executor).__name__
        logger.info("processing %d files, %d at a time, on %s", len(jobs), concurrency, placement)
        tasks = [partial(_run_job, process_job, job, settings) for job in jobs]
        results = list(iter_task_results(tasks, forward_progress, concurrency))
    contact_sheet = save_contact_sheet(results)
    return [replace(result, contact_sheet=contact_sheet) for result in results]


def _choose_concurrency(settings: Settings, config: BatchConfig) -> int:
    if settings.scheduler:
        return count_task_slots(settings.scheduler, settings.jobs)
    thread_count = min(config.max_threaded_jobs, get_core_count())
    return settings.jobs or max(get_default_worker_count(), thread_count)


def _needs_processes(jobs: list[Job], concurrency: int, config: BatchConfig) -> bool:
    sizes = (job.source.stat().st_size for job in jobs if is_file(job.source))
    return concurrency > config.max_threaded_jobs and sum(sizes) > config.max_threaded_input_bytes


def _run_job(
    process_job: JobProcessor, job: Job, settings: Settings, on_event: EventCallback
) -> Result:
    result = process_job(job, settings, on_event)
    on_event(Progress(job.source, "done", 1))
    return result


def _dispatch_job(
    executor: Executor,
    concurrency: int,
    segmented_slots: Semaphore,
    job: Job,
    settings: Settings,
    on_event: EventCallback,
) -> Result:
    """Send a short file to one worker, and a long video to many, segment by segment."""
    if _should_segment(job, settings):
        with segmented_slots:
            on_event(None)  # raises if the batch was cancelled during the wait
            return process_file(job, settings, on_event)
    worker_job = job
    if settings.scheduler:  # its workers have another working directory
        worker_job = replace(
            job,
            source=job.source.absolute(),
            output=job.output.absolute(),
            output_directory=job.output_directory and job.output_directory.absolute(),
        )
    task = partial(process_file, worker_job, to_worker_settings(settings))
    try:
        # Each worker gets twice its fraction of the cores, as a short file seldom saturates them.
        result = run_task(executor, task, on_event, max(concurrency // 2, 1))
    except Exception as error:  # whatever killed the worker, the other files continue
        return handle_failure(job, Withdrawer(job, settings), describe_failure(error))
    return replace(result, source=job.source)


def _should_segment(job: Job, settings: Settings) -> bool:
    has_prepass = settings.style == "inpaint" or settings.cover == "body" or settings.only_subjects
    if job.rejection_reason or has_prepass or settings.hardware_encoder:
        return False
    try:
        return is_segmentable(open_media(job.source))
    except Exception:  # the worker meets the same error, and reports it for this file alone
        logger.debug("%s: cannot be probed", job.source, exc_info=True)
        return False
