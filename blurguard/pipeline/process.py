"""Processing one file from source to output: the unit of work of every batch."""

import logging
from dataclasses import replace

from blurguard.errors import MediaError, UsageError, describe_failure
from blurguard.pipeline.outputs import Job
from blurguard.pipeline.render import check_encoder, prepare_render, render_job
from blurguard.pipeline.result import Result, StageTimer, list_visible_people
from blurguard.pipeline.stored_plans import load_or_analyze_plan
from blurguard.pipeline.thumbnails import ThumbnailCollector
from blurguard.pipeline.withdrawal import Withdrawer
from blurguard.progress import ProgressCallback, make_stage_reporter
from blurguard.settings import Settings

logger = logging.getLogger(__name__)


def process_file(job: Job, settings: Settings, progress: ProgressCallback | None = None) -> Result:
    """Analyze and render `job`, and return its `Result`. A failure is returned, not raised."""
    withdrawer = Withdrawer(job, settings)
    if job.rejection_reason:
        return handle_failure(job, withdrawer, job.rejection_reason, is_validated=False)
    is_validated = False
    try:
        prepared = prepare_render(job, settings)
        check_encoder(prepared)
        is_validated = True
        timer = StageTimer()
        with timer.measure("analyze"):
            on_fraction = make_stage_reporter(progress, job.source, "analyze")
            plan, plan_path = load_or_analyze_plan(
                prepared.media, job.source, prepared.sha256, settings, on_fraction
            )
        collector = ThumbnailCollector(prepared.media, plan.source, list_visible_people(plan))
        result = render_job(
            prepared,
            plan,
            withdrawer,
            progress,
            plan_path=plan_path,
            observe_frames=collector.observe_frames,
        )
        thumbnails = collector.collect_jpegs(list_visible_people(plan))
    except Exception as error:  # even a bug that one file triggers must not stop the batch
        logger.debug("failed on %s", job.source, exc_info=True)
        is_validated = is_validated and not isinstance(error, UsageError)
        return handle_failure(job, withdrawer, describe_failure(error), is_validated)
    visible = [
        replace(entry, thumbnail=thumbnails.get(entry.person, b"")) for entry in result.visible
    ]
    return replace(result, visible=visible, seconds=timer.seconds | result.seconds)


def handle_failure(
    job: Job, withdrawer: Withdrawer, message: str, is_validated: bool = True
) -> Result:
    """Return the failed `Result` of `job`, with the error `message`.

    Stale outputs are withdrawn if the job `is_validated`, and otherwise only named in a notice.
    """
    try:
        withdrawer.withdraw_after_failure(can_move=is_validated)
    except MediaError:
        logger.debug("%s: cannot be hashed, so its outputs are unknown", job.source, exc_info=True)
    except Exception as error:  # it must not replace the first error, or stop the batch
        message = f"{message}; {describe_failure(error)}"
    return Result(
        job.source,
        "failed",
        error=message,
        notices=withdrawer.notices,
        withdrawn_to=withdrawer.withdrawn_to,
    )
