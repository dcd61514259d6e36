"""Building renderers from `Settings`."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from blurguard.detection.detector import load_face_detector
from blurguard.media.alpha import wrap_with_alpha_redaction
from blurguard.media.frame import MediaSource, Renderer
from blurguard.plan.plan import Plan
from blurguard.progress import FractionCallback, discard_progress
from blurguard.rendering.mask_timeline import RenderOptions
from blurguard.rendering.renderer import PlanRenderer
from blurguard.runtime.tuning import release_freed_memory
from blurguard.settings import Settings
from blurguard.utils.filesystem import hash_file
from blurguard.utils.geometry import Array

if TYPE_CHECKING:
    from blurguard.media.photo import Photo
    from blurguard.media.video import Video


def create_renderer(
    media: MediaSource,
    plan: Plan,
    settings: Settings,
    on_fraction: FractionCallback = discard_progress,
) -> PlanRenderer:
    """Return a renderer that applies `plan` to `media`, with the render options in `settings`.

    Inpainting and body masks run a prepass here, whose progress goes to `on_fraction`.
    """
    load_detector = partial(load_face_detector, settings.models, settings.device)
    sticker = None if settings.sticker is None else str(settings.sticker)
    options = RenderOptions(settings.style, settings.cover, sticker, settings.only_subjects)
    release_freed_memory()  # what the analysis freed
    return PlanRenderer(media, plan, options, load_detector, on_fraction)


def wrap_alpha_redaction(renderer: PlanRenderer, media: "Video | Photo") -> Renderer:
    """Return `renderer`, extended to redact the alpha channel if `media` has one."""
    if not media.has_alpha:
        return renderer
    return wrap_with_alpha_redaction(renderer, create_matte_generator(media, renderer.plan))


def create_matte_generator(media: MediaSource, plan: Plan) -> Callable[[int], Array]:
    """Return a function from a pts of `media` to an (H, W) uint8 matte, 255 where `plan` hides."""
    people = [person.model_copy(update={"style": None}) for person in plan.people]
    unstyled_plan = plan.model_copy(update={"people": people})
    return create_renderer(media, unstyled_plan, Settings(style="solid")).render_matte


def compute_render_options_key(plan: Plan, settings: Settings) -> list[object]:
    """Return the values outside `plan` that affect its pixels: `settings` and sticker hashes."""
    stickers = {settings.sticker, *(person.sticker for person in plan.people if person.hidden)}
    paths = (Path(sticker) for sticker in stickers if sticker)
    sticker_hashes = sorted(hash_file(path) for path in paths if path.is_file())
    return [settings.style, settings.cover, settings.only_subjects, sticker_hashes]
