"""Applies a plan to frames.

Each frame passes through these stages, and is modified in place:

1. Save the clear areas and advance the inpainter, in frame order.
2. Inpaint people and cover bodies, on any thread.
3. Look up the head masks and save the subjects' pixels under them, in frame order.
4. Composite the head masks and restore the saved pixels.
"""

import logging
from collections.abc import Callable, Generator, Set
from contextlib import closing
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from blurguard.detection.detector import FaceDetector
from blurguard.media.frame import Frame, FramePlanes, Frames, MediaSource
from blurguard.plan.plan import Plan
from blurguard.progress import FractionCallback, discard_progress
from blurguard.rendering import compositing
from blurguard.rendering.config import DEFAULT_RENDERER_CONFIG, RendererConfig
from blurguard.rendering.mask_timeline import HeadMask, MaskTimeline, RenderOptions
from blurguard.rendering.occlusion import OcclusionResolver, SavedRegion, save_clear_regions
from blurguard.rendering.styles import load_sticker_pyramid
from blurguard.utils.geometry import Array
from blurguard.utils.threads import prefetch, run_in_parallel

if TYPE_CHECKING:
    from blurguard.inpainting.inpainter import Inpainter, InpaintTask

logger = logging.getLogger(__name__)


class _InpaintedFrame(NamedTuple):
    """The result of stage 2."""

    frame: Frame
    clear_regions: list[SavedRegion]
    removed_ids: Set[int] = frozenset()  # people who need no head mask


class _MaskedFrame(NamedTuple):
    """The result of stage 3."""

    frame: Frame
    saved_regions: list[SavedRegion]
    masks: list[HeadMask]
    frame_planes: FramePlanes | None  # None without masks, since writable planes may cost a copy


class PlanRenderer:
    """A `Renderer` that redacts the frames of `media` as `plan` and `options` specify.

    Inpainting, body covers and `only_subjects` need a prepass over `media`, which the constructor
    runs, calling `report_progress`. `load_face_detector` is called only if a detector is needed.
    """

    def __init__(
        self,
        media: MediaSource,
        plan: Plan,
        options: RenderOptions,
        load_face_detector: Callable[[], FaceDetector],
        report_progress: FractionCallback = discard_progress,
        config: RendererConfig = DEFAULT_RENDERER_CONFIG,
    ) -> None:
        self.plan, self._config = plan, config
        self._timeline = MaskTimeline(plan, options, config)
        self._occlusion_resolver = OcclusionResolver(load_face_detector, config)
        self._subject_ids = {person.id for person in plan.people if not person.hidden}
        hidden = [person for person in plan.people if person.hidden and person.kind != "clear"]
        for sticker in {options.sticker, *(person.sticker for person in hidden)} - {None}:
            load_sticker_pyramid(sticker)  # rejects an unreadable file before any output is written
        self._body_styles = {
            person.id: options.resolve_style(person)
            for person in hidden
            if (person.cover or options.cover) == "body" and person.kind == "face"
        }
        inpaint_ids = {person.id for person in hidden if options.resolve_style(person) == "inpaint"}
        self._inpainter: Inpainter | None = None
        if options.only_subjects or inpaint_ids or self._body_styles:
            from blurguard.inpainting import inpainter  # loads scipy

            logger.info(
                "running the inpainting prepass: people to remove: %d, bodies to cover: %d, "
                "only_subjects: %s",
                len(inpaint_ids),
                len(self._body_styles),
                options.only_subjects,
            )
            body_ids = self._body_styles.keys()
            request = inpainter.InpaintRequest(inpaint_ids, body_ids, options.only_subjects)
            self._inpainter = inpainter.Inpainter(
                media, plan, request, load_face_detector(), report_progress
            )
            for notice in self.notices:
                logger.info("inpainting fallback: %s", notice)

    @property
    def notices(self) -> list[str]:
        """Messages for the user that say where inpainting fell back to a blur."""
        return self._inpainter.notices if self._inpainter else []

    @property
    def has_prepass(self) -> bool:
        """Whether creating it read the whole source, which each segment's renderer would repeat."""
        return self._inpainter is not None

    def modifies_range(self, first_pts: int, last_pts: int) -> bool:
        """Return whether any frame from `first_pts` to `last_pts`, inclusive, may change."""
        if self._inpainter and self._inpainter.modifies_range(first_pts, last_pts):
            return True
        return self._timeline.has_masks_between(first_pts, last_pts)

    def __call__(self, frames: Frames) -> Frames:
        """Yield each of `frames` redacted, in order.

        Decoding, occlusion handling and compositing each get a thread: a crowd saturates one.
        """
        masked_frames = prefetch(self._iter_masked_frames(frames), self._config.prefetch_frames)
        with closing(masked_frames):
            for masked_frame in masked_frames:
                yield self._composite(masked_frame)

    def render_frame(self, frame: Frame) -> None:
        """Redact `frame` in place, for callers that request frames in any order."""
        inpaint = self._create_inpaint_task(frame)
        self._composite(self._resolve_masks(inpaint()))

    def render_matte(self, pts: int) -> Array:
        """Return the (H, W) uint8 opacity of the head masks at `pts`, at the plan's frame size."""
        size = self.plan.source.size
        return compositing.composite_matte(self._timeline.get_masks(pts, size), size, self._config)

    def close(self) -> None:
        """Stop the inpainter's read-ahead, and release its frames."""
        if self._inpainter:
            self._inpainter.close()

    def _iter_masked_frames(self, frames: Frames) -> Generator[_MaskedFrame, None, None]:
        with closing(prefetch(frames, self._config.prefetch_frames)) as decoded_frames:
            tasks = (self._create_inpaint_task(frame) for frame in decoded_frames)
            results = run_in_parallel(tasks) if self._inpainter else (task() for task in tasks)
            with closing(results):
                for inpainted_frame in results:
                    yield self._resolve_masks(inpainted_frame)

    def _create_inpaint_task(self, frame: Frame) -> Callable[[], _InpaintedFrame]:
        """Run stage 1, and return a function that runs stage 2."""
        clear_regions = []
        if self._timeline.has_clear_areas and self.modifies_range(frame.pts, frame.pts):
            frame_planes = frame.get_writable_planes()
            clear_boxes = self._timeline.get_masks(frame.pts, frame_planes.size).clear_boxes
            clear_regions = save_clear_regions(frame_planes, clear_boxes)
        task = self._inpainter.prepare_task(frame, self._redact_heads) if self._inpainter else None
        return partial(self._inpaint, frame, clear_regions, task)

    def _inpaint(
        self, frame: Frame, clear_regions: list[SavedRegion], task: "InpaintTask | None"
    ) -> _InpaintedFrame:
        if task is None:
            return _InpaintedFrame(frame, clear_regions)
        removed_ids = task.run()
        if body_ids := (self._body_styles.keys() & task.target.person_ids) - removed_ids:
            styles = {person_id: self._body_styles[person_id] for person_id in body_ids}
            compositing.composite_bodies(task.target, styles, self._subject_ids, self._config.style)
        return _InpaintedFrame(frame, clear_regions, removed_ids)

    def _resolve_masks(self, inpainted_frame: _InpaintedFrame) -> _MaskedFrame:
        frame, clear_regions, removed_ids = inpainted_frame
        if not self._timeline.has_masks_between(frame.pts, frame.pts):
            return _MaskedFrame(frame, clear_regions, [], None)
        frame_planes = frame.get_writable_planes()
        frame_masks = self._timeline.get_masks(frame.pts, frame_planes.size, removed_ids)
        subject_regions = self._occlusion_resolver.save_subject_regions(
            frame, frame_planes, self.plan.source.to_seconds(frame.pts), frame_masks
        )
        return _MaskedFrame(frame, subject_regions + clear_regions, frame_masks.masks, frame_planes)

    def _composite(self, masked_frame: _MaskedFrame) -> Frame:
        frame, saved_regions, masks, frame_planes = masked_frame
        if frame_planes is not None:
            compositing.composite_heads(frame_planes, masks, frame.pts, self._config)
        for region in saved_regions:
            region.restore()
        return frame

    def _redact_heads(self, frame: Frame) -> None:
        """Run stages 3 and 4 alone."""
        self._composite(self._resolve_masks(_InpaintedFrame(frame, [])))
