"""Serving the review page, for `blurguard review` and for `blurguard run --review`."""

import logging
import time
import webbrowser
from contextlib import closing
from threading import Thread

from blurguard.batch.runner import run_jobs
from blurguard.cli import display
from blurguard.errors import describe_failure
from blurguard.media.source import hash_source, open_media
from blurguard.pipeline.analyze import compute_analysis_key
from blurguard.pipeline.outputs import Job
from blurguard.pipeline.result import Result, list_review_reasons
from blurguard.pipeline.saved_options import REDACTION_FIELDS, omit_options
from blurguard.pipeline.stored_plans import load_or_analyze_plan
from blurguard.progress import Progress, ProgressCallback, make_stage_reporter
from blurguard.review.editor import PlanEditor
from blurguard.review.output import ReviewOutput
from blurguard.review.server import ReviewServer
from blurguard.review.session import ReviewSession
from blurguard.settings import Settings

logger = logging.getLogger(__name__)

SHUTDOWN_DELAY_SECONDS = 1.5  # lets the page poll that the run has finished


def serve_review_page(session: ReviewSession, port: int = 0, open_browser: bool = True) -> None:
    """Serve `session` on `port` (0 for any) until it finishes or Ctrl-C interrupts it."""
    with closing(session):
        server = ReviewServer(session, port)
        if session.finishes_run:
            print_message = display.print_status  # during a run, stdout may be for `--json`
            exit_hint = "Render all finishes the run; Ctrl-C abandons it."
        else:
            print_message = display.print_line
            exit_hint = "Press Ctrl-C when you are done."
        print_message(f"Review at {server.url}", "")
        print_message(f"Every change is saved at once. {exit_hint}", "dim")

        def stop_when_finished() -> None:
            session.finished.wait()
            time.sleep(SHUTDOWN_DELAY_SECONDS)
            server.stop()

        if session.finishes_run:
            Thread(target=stop_when_finished, daemon=True).start()
        if open_browser:
            webbrowser.open(server.url)
        server.serve()


def run_with_review(jobs: list[Job], settings: Settings) -> list[Result]:
    """Return a result for each of `jobs`, serving the page before rendering if any needs review."""
    compute_analysis_key(settings)  # a missing model fails the run once, rather than every file
    with display.show_progress_bars(len(jobs)) as progress:
        analyses = [_analyze_job(job, settings, progress) for job in jobs]
    outputs: dict[Job, ReviewOutput] = {}
    if any(needs_review for _, needs_review in analyses):
        session = ReviewSession([editor for editor, _ in analyses], settings, finishes_run=True)
        serve_review_page(session)
        if not session.finished.is_set():
            raise KeyboardInterrupt
        settings = _omit_changed_options(settings, session)
        outputs = {file.editor.job: file.output for file in session.files}
    with display.show_progress_bars(len(jobs)) as progress:
        results = run_jobs(jobs, settings, progress)
    return [
        outputs[job].extend_result(result) if job in outputs else result
        for job, result in zip(jobs, results, strict=True)
    ]


def _omit_changed_options(settings: Settings, session: ReviewSession) -> Settings:
    """Return `settings` without the options that the page changed, so that the saved ones apply."""
    snapshots = [snapshot for file in session.files if (snapshot := file.editor.snapshot)]
    changed_names = [
        name
        for name in REDACTION_FIELDS
        for snapshot in snapshots
        if getattr(snapshot.settings, name) != getattr(settings, name)
    ]
    return omit_options(settings, changed_names)


def _analyze_job(
    job: Job, settings: Settings, progress: ProgressCallback | None
) -> tuple[PlanEditor, bool]:
    """Return an editor for the plan of `job`, and whether that plan needs review."""
    plan_path, needs_review = None, False
    try:
        if not job.rejection_reason:
            report = make_stage_reporter(progress, job.source, "analyze")
            media, sha256 = open_media(job.source), hash_source(job.source)
            plan, plan_path = load_or_analyze_plan(media, job.source, sha256, settings, report)
            has_drifted_box = any(person.unsure for person in plan.people)
            needs_review = bool(list_review_reasons(plan)) or has_drifted_box
    except Exception as error:  # it fails only this file: the page and the run each report it
        logger.info("%s: analysis before review failed: %s", job.source, describe_failure(error))
    if progress:
        progress(Progress(job.source, "done", 1))
    return PlanEditor(job, settings, plan_path), needs_review
