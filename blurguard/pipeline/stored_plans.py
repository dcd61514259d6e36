"""The plan files that `run`, `review` and `analyze` store for a source, and deleting them."""

import logging
from pathlib import Path

from blurguard.errors import OutputError, PlanError, UsageError
from blurguard.media.formats import is_media
from blurguard.media.frame import MediaSource
from blurguard.media.source import hash_source, open_media
from blurguard.pipeline.analyze import analyze_media, compute_analysis_key
from blurguard.pipeline.segments import delete_checkpoints
from blurguard.plan.corrections import edit_store
from blurguard.plan.discovery import MISSING_DIGEST, find_changed_plan_files, get_file_key
from blurguard.plan.edits import record_file_edits
from blurguard.plan.plan import Plan
from blurguard.plan.storage import get_plans_directory, list_stored_plans, read_plan
from blurguard.progress import FractionCallback, ProgressCallback, make_stage_reporter
from blurguard.settings import PathLike, Settings
from blurguard.utils.arguments import check_argument_types
from blurguard.utils.directories import KEY_LENGTH, compute_key
from blurguard.utils.filesystem import is_same_file

logger = logging.getLogger(__name__)

HIDE_KEY_LENGTH = 8  # hex digits in a plan's file name


def get_stored_plan_path(sha256: str, settings: Settings) -> Path:
    """Return the path of the plan for source `sha256`, which `everyone` and `hide` also select."""
    name_parts = [sha256[:KEY_LENGTH]]
    if settings.everyone:
        name_parts.append("everyone")
    if settings.hide:
        name_parts += "hide", compute_key(sorted(map(str, settings.hide)))[:HIDE_KEY_LENGTH]
    return get_plans_directory() / f"{'-'.join(name_parts)}.json"


def load_or_analyze_plan(
    media: MediaSource, source: Path, sha256: str, settings: Settings, on_fraction: FractionCallback
) -> tuple[Plan, Path]:
    """Return the plan for `media`, opened from `source` with hash `sha256`, and the plan's path.

    The stored plan is reused if its analysis key matches `settings`; otherwise it is replaced.
    """
    path = get_stored_plan_path(sha256, settings)

    def load_stored_plan() -> Plan | None:
        plan = Plan.load(path) if path.exists() else None
        if plan and plan.source.sha256 != sha256:
            raise PlanError(f"{path} is not a valid plan: source.sha256: made for another video")
        return plan

    plan = load_stored_plan()
    if plan and _is_reusable(plan, media, settings):
        logger.info("%s: reusing the stored plan %s", source, path)
        plan.source.path = str(source.absolute())
    else:
        reason = "its stored plan is from another version or settings" if plan else "it has no plan"
        logger.info("%s: analyzing, because %s", source, reason)
        del plan  # a long video's is large, and the file may be edited during the analysis
        plan = analyze_media(media, source, sha256, settings, on_fraction, load_stored_plan)
    plan.save(path)
    return plan, path


def _is_reusable(plan: Plan, media: MediaSource, settings: Settings) -> bool:
    if plan.source.size != media.size or not plan.stamp:
        return False
    return plan.stamp.analysis == compute_analysis_key(settings)


def analyze_to_file(
    plan_path: Path, source: Path, settings: Settings, progress: ProgressCallback | None
) -> Plan:
    """Analyze `source`, ignoring any stored plan, save the plan to `plan_path`, and return it.

    An existing file that is not a plan of the same source needs `settings.overwrite`.
    """
    if is_media(plan_path):
        raise UsageError(f"{plan_path} is named as footage: give the plan a name ending in .json")
    media, sha256 = open_media(source), hash_source(source)
    if is_same_file(plan_path, source):
        raise OutputError(f"its plan {plan_path} would overwrite it")

    def load_existing_plan() -> Plan | None:
        if not plan_path.exists():
            return None
        try:
            if read_plan(plan_path).content.source.sha256 != sha256:
                raise PlanError(f"{plan_path} is another video's plan")
        except PlanError as error:
            if not settings.overwrite:
                raise OutputError(f"{error}; pass --overwrite to replace it") from error
            with edit_store(sha256) as store:
                store.files.pop(get_file_key(plan_path), None)
            return None
        existing = Plan.load(plan_path)
        existing.sync_corrections()  # records the manual edits, and starts tracking the file
        return existing

    load_existing_plan()  # fails before the analysis instead of after it
    on_fraction = make_stage_reporter(progress, source, "analyze")
    plan = analyze_media(media, source, sha256, settings, on_fraction, load_existing_plan)
    plan.save(plan_path)
    return plan


@check_argument_types
def forget(src: PathLike) -> int:
    """Delete the corrections, saved options, stored plans and checkpoints of the file `src`.

    Returns the number of corrections that were deleted.
    """
    source = Path(src)
    sha256 = hash_source(source)
    with edit_store(sha256) as store:
        files = find_changed_plan_files(store, sha256, source.absolute(), skip_invalid=True)
        record_file_edits(store, files)  # or the next run would record them as new corrections
        correction_count = sum(correction.person is not None for correction in store.corrections)
        store.corrections, store.look = [], None
        store.files = {
            key: tracked for key, tracked in store.files.items() if tracked.digest != MISSING_DIGEST
        }
        for path in list_stored_plans(sha256):
            path.unlink(missing_ok=True)
    delete_checkpoints(sha256)
    return correction_count
