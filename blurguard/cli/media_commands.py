"""The `run`, `analyze`, `render` and `verify` commands."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NoReturn

import typer
from typer import Argument, Context, Option

from blurguard.batch.discovery import discover_files
from blurguard.cli import display, options
from blurguard.errors import BlurGuardError, MediaError, OutputError, UsageError
from blurguard.settings import Settings
from blurguard.utils.text import format_count, format_time_ranges

if TYPE_CHECKING:
    from blurguard.pipeline.result import Result
    from blurguard.pipeline.verify import Finding


@contextmanager
def add_path_to_errors(path: Path) -> Iterator[None]:
    """Prefix `path` to a `MediaError` or `OutputError` from the block, which gives only a cause."""
    try:
        yield
    except (MediaError, OutputError) as error:
        raise BlurGuardError(f"{path}: {error}") from error


def _summarize_and_exit(
    results: "list[Result]",
    as_json: bool,
    review_targets: Sequence[tuple[Path, Path | None]],
    ignored_files: Sequence[Path] = (),
) -> NoReturn:
    """Print the summary, with a `review` command for each (input, output) in `review_targets`."""
    from blurguard.cli.summary import format_review_command, print_summary

    review_commands = [format_review_command(*target) for target in review_targets]
    print_summary(results, as_json, review_commands, ignored_files)
    raise typer.Exit(int(not all(result.ok for result in results)))


def run(
    context: Context,
    inputs: Annotated[list[Path], Argument(metavar="INPUT...", help="Videos, photos or folders.")],
    out: options.Out = None,
    as_json: options.Json = False,
    review: Annotated[
        bool, Option("--review", help="Open the review page first, if any file needs it.")
    ] = False,
    everyone: options.Everyone = False,
    keep: options.Keep = None,
    hide: options.Hide = None,
    keep_above: options.KeepAbove = Settings.keep_above,
    thorough: options.Thorough = False,
    style: options.StyleChoice = Settings.style,
    cover: options.CoverChoice = Settings.cover,
    sticker: options.Sticker = None,
    only_subjects: options.OnlySubjects = False,
    codec: options.CodecChoice = Settings.codec,
    quality: options.QualityChoice = Settings.quality,
    hardware_encoder: options.HardwareEncoder = None,
    reencode: options.Reencode = False,
    overwrite: options.Overwrite = False,
    models: options.Models = None,
    device: options.DeviceChoice = Settings.device,
    jobs: options.Jobs = None,
    scheduler: options.Scheduler = None,
) -> None:
    """Keep the subjects and hide the passers-by."""
    settings = options.build_settings(context)
    discovered = discover_files(inputs, out, settings.codec)
    jobs_to_run, ignored_files = discovered.jobs, discovered.ignored_files
    if not jobs_to_run:
        ignored_count = format_count(len(ignored_files), "other file")
        contents = f"only {ignored_count}" if ignored_files else "nothing to read"
        input_names = ", ".join(map(str, inputs))
        raise UsageError(f"there are no videos or photos in {input_names}: {contents}")
    from blurguard.batch.runner import run_jobs

    display.fetch_models(settings)
    if review:
        from blurguard.cli.review_runner import run_with_review

        results = run_with_review(jobs_to_run, settings)
    else:
        with display.show_progress_bars(len(jobs_to_run)) as progress:
            results = run_jobs(jobs_to_run, settings, progress)
    flagged_files = [(result.source, result.output) for result in results if result.needs_review]
    review_targets = [(inputs[0], out)] if len(inputs) == 1 else flagged_files
    _summarize_and_exit(results, as_json, review_targets, ignored_files)


def analyze(
    context: Context,
    video: Annotated[Path, Argument(help="A video or photo.")],
    out: Annotated[Path, Option("-o", "--out", metavar="PLAN", help="The plan file to write.")],
    as_json: options.Json = False,
    everyone: options.Everyone = False,
    keep: options.Keep = None,
    hide: options.Hide = None,
    keep_above: options.KeepAbove = Settings.keep_above,
    overwrite: options.Overwrite = False,
    models: options.Models = None,
    device: options.DeviceChoice = Settings.device,
    jobs: options.Jobs = None,
) -> None:
    """Decide who stays, and write that as a plan to correct and render."""
    settings = options.build_settings(context)
    from blurguard.pipeline.result import Result, add_plan_summary
    from blurguard.pipeline.stored_plans import analyze_to_file

    display.fetch_models(settings)
    with add_path_to_errors(video), display.show_progress_bars() as progress:
        plan = analyze_to_file(out, video, settings, progress)
    result = add_plan_summary(Result(video, "done", plan=out), plan)
    _summarize_and_exit([result], as_json, [(out, None)])


def render(
    context: Context,
    plan: Annotated[Path, Argument(help="A plan from `analyze` or `run`.")],
    out: options.Out = None,
    source: options.SourceFile = None,
    as_json: options.Json = False,
    thorough: options.Thorough = False,
    style: options.StyleChoice = Settings.style,
    cover: options.CoverChoice = Settings.cover,
    sticker: options.Sticker = None,
    only_subjects: options.OnlySubjects = False,
    codec: options.CodecChoice = Settings.codec,
    quality: options.QualityChoice = Settings.quality,
    hardware_encoder: options.HardwareEncoder = None,
    reencode: options.Reencode = False,
    overwrite: options.Overwrite = False,
    models: options.Models = None,
    jobs: options.Jobs = None,
) -> None:
    """Write the video that a plan describes, with no new analysis."""
    settings = options.build_settings(context)
    import blurguard

    loaded_plan = blurguard.Plan.load(plan)
    with (
        add_path_to_errors(source or Path(loaded_plan.source.path)),
        display.show_progress_bars() as progress,
    ):
        result = blurguard.render(loaded_plan, out, settings, progress, src=source)
    _summarize_and_exit([result], as_json, [(plan, out)])


def verify(
    context: Context,
    output: Annotated[Path, Argument(help="A finished video or photo.")],
    plan: Annotated[Path, Option(help="The plan from which it was rendered.")],
    as_json: options.Json = False,
    models: options.Models = None,
    device: options.DeviceChoice = Settings.device,
) -> None:
    """Search every frame for faces that show and are not surely kept. Exits 1 if any do."""
    settings = options.build_settings(context)
    import blurguard

    loaded_plan = blurguard.Plan.load(plan)
    with add_path_to_errors(output), display.show_progress_bars() as progress:
        findings = blurguard.verify(output, loaded_plan, settings, progress)
    if as_json:
        display.print_json({"findings": [vars(finding) for finding in findings]})
    else:
        _print_findings(output, findings)
    raise typer.Exit(int(bool(findings)))


def _print_findings(output: Path, findings: "list[Finding]") -> None:
    for finding in findings:
        x1, y1, x2, y2 = finding.box
        time_range = format_time_ranges([(finding.start, finding.end)])
        label = f"person {finding.person} is kept in doubt" if finding.person else "a face shows"
        display.print_line(
            f"{time_range}  {label} at x {x1}-{x2}, y {y1}-{y2} (score {finding.score})"
        )
    face_count = format_count(len(findings), "face")
    conclusion = f"{face_count} to look at" if findings else "only kept faces show"
    display.print_line(f"{output}: {conclusion}", "bold")
