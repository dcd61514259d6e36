"""Opening a plan's source, and checking that the plan was made for it."""

from pathlib import Path
from typing import TYPE_CHECKING

from blurguard.errors import MediaError, PlanError
from blurguard.media.frame import MediaSource
from blurguard.media.source import hash_source, open_media
from blurguard.plan.plan import Plan

if TYPE_CHECKING:
    from blurguard.media.photo import Photo
    from blurguard.media.video import Video


def open_plan_source(plan: Plan) -> "Video | Photo":
    """Return the media at `plan.source.path`, after checking its hash."""
    path = Path(plan.source.path)
    try:
        media = open_media(path)  # before hashing, because it detects any later change
        check_source_hash(plan, path, hash_source(path))
        return media
    except MediaError as error:
        raise MediaError(f"the plan's source, {path}, {error}") from error


def check_source_hash(plan: Plan, path: Path, sha256: str) -> None:
    """Raise `PlanError` unless `plan` was made for the file at `path`, whose hash is `sha256`."""
    if sha256 != plan.source.sha256:
        raise PlanError(f"source.sha256: the plan was made for another video, not {path}")


def check_source_format(plan: Plan, media: MediaSource) -> None:
    """Raise `PlanError` unless `plan` has the frame size and time base of `media`.

    A plan with an edited header would put every mask at the wrong position or time.
    """
    fields = {
        "width": (plan.source.width, media.size[0]),
        "height": (plan.source.height, media.size[1]),
        "time_base": (plan.source.time_base, media.time_base.as_integer_ratio()),
    }
    for name, (planned, actual) in fields.items():
        if planned != actual:
            raise PlanError(f"source.{name}: the plan says {planned}, the video {actual}")
