"""The `review`, `export`, `forget`, `doctor`, `cast`, `train` and `evaluate` commands."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Context, Option

from blurguard.batch.discovery import discover_jobs
from blurguard.cli import display, options
from blurguard.cli.media_commands import add_path_to_errors
from blurguard.errors import BlurGuardError, UsageError
from blurguard.settings import Settings
from blurguard.utils.text import format_count

if TYPE_CHECKING:
    from blurguard.pipeline.doctor import Check


LabeledInputs = Annotated[
    list[Path] | None,
    Argument(
        metavar="INPUT...", help="Corrected plans, NAME.labels.json files, or folders of them."
    ),
]
Quick = Annotated[bool, Option("--quick", help="Train briefly: rougher, in a tenth of the time.")]


def add_member(
    context: Context,
    name: str,
    photo_paths: Annotated[
        list[Path] | None, Argument(metavar="PICTURE...", help="Pictures of them, or folders.")
    ] = None,
    plan_path: Annotated[
        Path | None, Option("--plan", help="Learn them from this plan's video instead.")
    ] = None,
    person_id: Annotated[int | None, Option("--person", help="Their number in that plan.")] = None,
    models: options.Models = None,
) -> None:
    """Add someone, or more pictures of someone."""
    if (plan_path is None) != (person_id is None) or not (photo_paths or plan_path):
        raise UsageError("give some pictures, or both --plan and --person")
    from blurguard.detection.detector import load_face_detector
    from blurguard.pipeline.source import open_plan_source
    from blurguard.plan.plan import Plan
    from blurguard.recognition import enrollment, store

    detector = load_face_detector(options.build_settings(context).models)
    photos = [photo for path in photo_paths or [] for photo in enrollment.list_photos(path)]
    crops = [enrollment.enroll_from_photo(photo, detector) for photo in photos]
    if plan_path and person_id is not None:
        plan = Plan.load(plan_path)
        media = open_plan_source(plan)
        crops += enrollment.enroll_from_plan(media, plan, plan.person(person_id), detector)
    member = store.add_member(name, crops)
    crop_count = format_count(len(member.crops), "view")
    display.print_line(f"{member.name} is in the cast, with {crop_count}")


def list_members(as_json: options.Json = False) -> None:
    """List the cast."""
    from blurguard.recognition import store

    members = store.list_members()
    if as_json:
        entries = [{"name": member.name, "views": len(member.crops)} for member in members]
        display.print_json({"cast": entries})
        return
    for member in members:
        display.print_line(f"{member.name}  ({format_count(len(member.crops), 'view')})")
    if not members:
        display.print_line(
            "The cast is empty. Add someone with `blurguard cast add NAME PICTURE...`."
        )


def remove_member(name: str) -> None:
    """Delete someone's pictures from the cast."""
    from blurguard.recognition import store

    store.remove_member(name)
    display.print_line(f"{name} is removed")


def train(
    context: Context,
    out: Annotated[Path, Option("-o", "--out", help="The folder to write the model to.")],
    inputs: LabeledInputs = None,
    from_scratch: Annotated[
        bool, Option("--from-scratch", help="Start from nothing, not from the shipped model.")
    ] = False,
    quick: Quick = False,
    models: options.Models = None,
) -> None:
    """Fit the classifier to your own way of filming."""
    from blurguard.training import trainer

    settings = options.build_settings(context)
    display.fetch_models(settings)
    trainer.train_models(inputs or [], out, settings, from_scratch, quick, display.print_status)
    display.print_line(f"The model is in {out}. Name that folder with --models to use it.")


def evaluate(
    context: Context,
    inputs: LabeledInputs,
    people: Annotated[
        Path | None, Option(help="Score the actor detector instead, on this file's identities.")
    ] = None,
    ablate: Annotated[
        bool, Option("--ablate", help="Leave out each group of features in turn instead.")
    ] = False,
    quick: Quick = False,
    as_json: options.Json = False,
    models: options.Models = None,
) -> None:
    """Compare methods on labelled clips, cross-validated by clip."""
    settings = options.build_settings(context)
    assert inputs
    rows: Iterable[Any]
    if people:
        from blurguard.training.actor_evaluation import evaluate_actors

        rows = evaluate_actors(people, inputs[0], settings)
    else:
        from blurguard.training import dnn_crf, evaluation

        preset = dnn_crf.QUICK_PRESET if quick else dnn_crf.FULL_PRESET
        rows = evaluation.evaluate_methods(inputs, settings, preset, ablate, display.print_status)
    table = [vars(row) for row in rows]
    if as_json:
        display.print_json({"rows": table})
    else:
        display.print_table(table)


def review(
    context: Context,
    input_path: Annotated[
        Path, Argument(metavar="INPUT", help="A video, a photo, a plan or a folder.")
    ],
    out: options.Out = None,
    port: Annotated[int, Option(min=0, max=65535, help="0 takes any free port.")] = 0,
    browser: Annotated[bool, Option(help="Open the page in your browser.")] = True,
    style: options.StyleChoice = Settings.style,
    cover: options.CoverChoice = Settings.cover,
    sticker: options.Sticker = None,
    only_subjects: options.OnlySubjects = False,
    thorough: options.Thorough = False,
    codec: options.CodecChoice = Settings.codec,
    quality: options.QualityChoice = Settings.quality,
    hardware_encoder: options.HardwareEncoder = None,
    reencode: options.Reencode = False,
    overwrite: options.Overwrite = False,
    models: options.Models = None,
) -> None:
    """Check and correct the verdicts on a local web page."""
    if not input_path.exists():
        raise UsageError(f"{input_path} does not exist")
    from blurguard.cli.review_runner import serve_review_page
    from blurguard.review.session import ReviewSession, create_editors

    settings = options.build_settings(context)
    display.fetch_models(settings)
    editors = create_editors(input_path, out, settings)
    serve_review_page(ReviewSession(editors, settings), port, browser)


def export(
    plan: Annotated[Path, Argument(help="A plan from `analyze` or `run`.")],
    out: Annotated[
        list[Path] | None,
        Option(
            "-o",
            "--out",
            help="A .mov, .mp4 or .mkv for the matte, or a .csv for the tracks. Repeatable.",
            show_default="NAME.matte.mov and NAME.tracks.csv",
        ),
    ] = None,
    source: options.SourceFile = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Write a black-and-white matte for an editor, and the tracks as MOT-format CSV."""
    import blurguard

    loaded_plan = blurguard.Plan.load(plan)
    loaded_plan.source.path = str(source or loaded_plan.source.path)
    stem = Path(loaded_plan.source.path).stem
    matte_path, tracks_path = Path(f"{stem}.matte.mov"), Path(f"{stem}.tracks.csv")
    default_targets = [matte_path, tracks_path] if loaded_plan.source.frames > 1 else [tracks_path]
    for target in out or default_targets:
        with display.show_progress_bars() as progress:
            blurguard.export(loaded_plan, target, overwrite=overwrite, progress=progress)
        display.print_line(f"wrote {target}")


def forget(
    inputs: Annotated[list[Path], Argument(metavar="INPUT...", help="Videos, photos or folders.")],
) -> None:
    """Drop your corrections and saved options for some files, to judge them afresh."""
    import blurguard

    for job in discover_jobs(inputs, None, "auto"):
        with add_path_to_errors(job.source):
            count = blurguard.forget(job.source)
        display.print_line(f"{job.source}: forgot {format_count(count, 'correction')}")


def doctor(context: Context, as_json: options.Json = False, models: options.Models = None) -> None:
    """Report the models, the encoders, and what is missing."""
    from blurguard.pipeline.doctor import run_checks

    settings = options.build_settings(context)
    with suppress(BlurGuardError, ImportError):  # the checks report these
        display.fetch_models(settings, force_embedder=True)
    checks = list(run_checks(settings))
    if as_json:
        display.print_json({"checks": [vars(check) for check in checks]})
    else:
        for check in checks:
            _print_check(check)
    raise typer.Exit(int(any(check.needed and not check.ok for check in checks)))


def _print_check(check: "Check") -> None:
    if check.ok:
        status, color = "ok", "green"
    elif check.needed:
        status, color = "MISSING", "red"
    else:
        status, color = "absent", "yellow"
    display.stdout_console.print(
        display.escape_text(f"{status:8}", color)
        + display.escape_text(f"{check.name:19}{check.detail}")
    )
