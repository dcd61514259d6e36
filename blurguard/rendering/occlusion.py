"""Occlusion handling: masks go behind subjects, but never uncover a hidden face that is detected.

A subject's pixels are saved before the masks are composited, and blended back afterward.
"""

from collections.abc import Callable
from enum import Enum, auto
from functools import cache, partial
from typing import NamedTuple

import cv2
import numpy as np

from blurguard.detection.detections import SAME_FACE_IOU
from blurguard.detection.detector import FaceDetector
from blurguard.detection.preprocessing import BrightenedImage
from blurguard.media.frame import Frame, FramePlanes
from blurguard.rendering.config import DEFAULT_RENDERER_CONFIG, OcclusionConfig, RendererConfig
from blurguard.rendering.mask_timeline import FrameMasks, HeadMask, SubjectFace
from blurguard.segmentation.head_masks import Superellipse, build_face_ellipse, compute_face_size
from blurguard.segmentation.mask_propagation import (
    MaskPropagator,
    PropagatedMask,
    Window,
    compute_crop_box,
    expand_face_box,
)
from blurguard.segmentation.roi import PlaneRoi
from blurguard.utils.geometry import Array, Box, Size, compute_iou, compute_union_box, has_overlap


class SavedRegion(NamedTuple):
    """Original pixels of `roi`, to blend back through `alpha` after compositing."""

    roi: PlaneRoi
    pixels: list[Array]
    alpha: Array

    def restore(self) -> None:
        """Blend the saved pixels into the frame."""
        self.roi.blend(self.pixels, self.alpha)


class _OverlapKind(Enum):
    """The part of a subject that a hidden face overlaps, and so what its detection decides."""

    EDGE = auto()  # only how tightly the hidden face is covered
    BODY = auto()  # whether its area is uncovered, as being behind the subject's body
    FACE = auto()  # that, and whether the subject's face is covered


class _Overlap(NamedTuple):
    """A hidden face on a subject, sampled on the grid of the saved region."""

    mask: HeadMask
    kind: _OverlapKind
    window: Window
    face_alpha: Array  # of the hidden face, in `window`


class _Visibility(NamedTuple):
    """Which of a hidden face and the subject's face were detected at `seconds`."""

    seconds: float
    is_hidden_face_detected: bool
    is_subject_detected: bool


class _VisibilityChecker:
    """Runs ROI detection on overlapping faces: the one that is detected is in front."""

    def __init__(
        self, load_face_detector: Callable[[], FaceDetector], config: OcclusionConfig
    ) -> None:
        self._load_face_detector, self._config = load_face_detector, config
        self._cache: dict[tuple[int, int], _Visibility] = {}  # by subject id and hidden person id

    def check_overlaps(
        self,
        subject: SubjectFace,
        overlaps: list[_Overlap],
        get_image: Callable[[], Array],
        seconds: float,
    ) -> list[_Visibility]:
        """Return one result for each of `overlaps`, from the cache where that is safe."""
        self._cache = {
            pair: visibility
            for pair, visibility in self._cache.items()
            if 0 <= seconds - visibility.seconds < self._config.detection_cache_seconds
        }
        cached_results = [self._get_cached(subject, overlap) for overlap in overlaps]
        unchecked_masks = [
            overlap.mask
            for overlap, cached in zip(overlaps, cached_results, strict=True)
            if not cached
        ]
        new_results = []
        if unchecked_masks:
            new_results = self._detect_faces(get_image(), unchecked_masks, subject.box, seconds)
        for mask, visibility in zip(unchecked_masks, new_results, strict=True):
            self._cache[subject.person_id, mask.person_id] = visibility
        return [cached or new_results.pop(0) for cached in cached_results]

    def _get_cached(self, subject: SubjectFace, overlap: _Overlap) -> _Visibility | None:
        """Return an earlier result only where, if out of date, it cannot uncover a face."""
        cached = self._cache.get((subject.person_id, overlap.mask.person_id))
        if overlap.kind is _OverlapKind.EDGE:
            return cached
        if overlap.kind is _OverlapKind.BODY and cached and cached.is_hidden_face_detected:
            return cached
        return None

    def _detect_faces(
        self, image: Array, masks: list[HeadMask], subject_box: Box, seconds: float
    ) -> list[_Visibility]:
        """Assign each detection to the subject or to hidden faces, whichever has the higher IoU."""
        boxes = np.array([*(mask.face_box for mask in masks), subject_box])
        needs_subject_detection = any(
            has_overlap(mask.face_box, subject_box)
            or _can_be_in_front(mask.face_box, subject_box, self._config)
            for mask in masks
        )
        detections = self._load_face_detector().detect_rois(
            BrightenedImage(image),
            boxes if needs_subject_detection else boxes[:-1],
            self._config.min_detection_score,
        )
        ious = compute_iou(boxes[:, None], detections)
        hidden_matches = ious[:-1] > np.maximum(ious[-1], SAME_FACE_IOU)
        subject_matches = (ious[-1] > SAME_FACE_IOU) & ~hidden_matches.any(axis=0)
        is_subject_detected = bool(subject_matches.any())
        return [
            _Visibility(seconds, is_detected, is_subject_detected)
            for is_detected in hidden_matches.any(axis=1).tolist()
        ]


class OcclusionResolver:
    """Finds the subjects' pixels that masks must not cover, fastest on frames in time order.

    `load_face_detector` is called only when a hidden face overlaps a subject.
    """

    def __init__(
        self,
        load_face_detector: Callable[[], FaceDetector],
        config: RendererConfig = DEFAULT_RENDERER_CONFIG,
    ) -> None:
        self._config, self._head_config = config.occlusion, config.head_mask
        self._visibility_checker = _VisibilityChecker(load_face_detector, self._config)
        self._propagator = MaskPropagator(self._config.propagation)
        ramp = np.linspace(0, 1, 256, dtype=np.float32)
        self._matte_lut = np.clip(self._config.matte_contrast_gain * (ramp - 0.5) + 0.5, 0, 1)

    def save_subject_regions(
        self, frame: Frame, frame_planes: FramePlanes, seconds: float, frame_masks: FrameMasks
    ) -> list[SavedRegion]:
        """Return the regions to restore after `frame_masks` are composited into `frame_planes`.

        `frame_planes` are the planes of `frame`, whose time is `seconds`. They are not modified.
        """
        config, masks, frame_size = self._config, frame_masks.masks, frame_planes.size
        subjects = [
            subject
            for subject in frame_masks.subjects
            if self._has_nearby_mask(subject.box, masks, frame_size)
        ]
        if not subjects:
            return []
        subjects.sort(key=lambda subject: -compute_face_size(subject.box))
        get_image = cache(partial(frame.to_bgr, frame_size))
        paint_boxes = [self._compute_paint_box(mask) for mask in masks]
        regions = []
        for rank, subject in enumerate(subjects):
            person_mask = None
            is_large = compute_face_size(subject.box) >= config.min_segmented_face_px
            if rank < config.max_segmented_subjects and is_large:
                crop_box = compute_crop_box(subject.box, frame_size, config.propagation.person_mask)
                active_boxes = [box for box in paint_boxes if has_overlap(box, crop_box)]
                person_key = subject.person_id, subject.shot_index
                person_mask = self._propagator.update_mask(
                    person_key, subject.box, active_boxes, frame_planes, get_image, seconds
                )
            covered_boxes = self._find_covered_boxes(subject.box, person_mask, paint_boxes)
            if covered_boxes and (roi := PlaneRoi(frame_planes, compute_union_box(covered_boxes))):
                alpha = self._compute_alpha(roi, subject, person_mask, masks, get_image, seconds)
                if alpha.any():
                    regions.append(SavedRegion(roi, roi.copy_pixels(), alpha))
        return regions

    def _compute_alpha(
        self,
        roi: PlaneRoi,
        subject: SubjectFace,
        person_mask: PropagatedMask | None,
        masks: list[HeadMask],
        get_image: Callable[[], Array],
        seconds: float,
    ) -> Array:
        """Return how far `subject` is in front of `masks`, 0 to 1, on a coarse grid over `roi`."""
        config = self._config
        cell_px = max(compute_face_size(subject.box) / config.cells_per_face_size, 1)
        xs, ys = roi.compute_cell_centers(roi.compute_grid_size(cell_px))
        face_ellipse = self._build_ellipse(subject.box, config.subject_face_scale)
        face_alpha = _rasterize_shapes([face_ellipse], xs, ys)
        if person_mask:
            body_alpha = cv2.LUT(person_mask.sample_grid(xs, ys), self._matte_lut)
            detected_face_scale = config.detected_face_scale
        else:
            head_ellipse = self._build_ellipse(subject.box, config.subject_head_scale)
            body_alpha = _rasterize_shapes([head_ellipse], xs, ys)
            detected_face_scale = self._head_config.hidden_face_scale

        alpha = np.maximum(face_alpha, body_alpha)
        overlapping_masks = [
            mask
            for mask in masks
            if has_overlap(mask.face_box, roi.bounds)
            and alpha[_find_window(mask.face_box, xs, ys)].any()
        ]
        # A drawn region is always in front.
        foreground_shapes = [mask.shape for mask in overlapping_masks if mask.shape.is_rectangle]
        head_masks = [mask for mask in overlapping_masks if not mask.shape.is_rectangle]
        core_shapes = self._build_core_shapes(subject.box) if head_masks else []
        core_alpha = _rasterize_shapes(core_shapes, xs, ys)
        overlaps = [
            self._classify_overlap(mask, face_alpha, core_alpha, xs, ys) for mask in head_masks
        ]
        results = self._visibility_checker.check_overlaps(subject, overlaps, get_image, seconds)
        for overlap, visibility in zip(overlaps, results, strict=True):
            box, window = overlap.mask.face_box, overlap.window
            if _can_be_in_front(box, subject.box, config) and not visibility.is_subject_detected:
                foreground_shapes.append(overlap.mask.shape)
            elif visibility.is_hidden_face_detected:
                foreground_shapes.append(self._build_ellipse(box, detected_face_scale))
            else:  # it may be behind the subject, or merely too blurred or occluded to detect
                body_alpha[window] *= np.maximum(1 - overlap.face_alpha, core_alpha[window])

        alpha = np.maximum(face_alpha, body_alpha)
        for shape in foreground_shapes:
            rows, columns = _find_window(shape.bounds, xs, ys)
            alpha[rows, columns] *= 1 - shape.compute_alpha(xs[columns], ys[rows])
        return alpha

    def _classify_overlap(
        self, mask: HeadMask, subject_face_alpha: Array, core_alpha: Array, xs: Array, ys: Array
    ) -> _Overlap:
        ellipse = self._build_ellipse(mask.face_box, self._head_config.hidden_face_scale)
        window = rows, columns = _find_window(ellipse.bounds, xs, ys)
        face_alpha = ellipse.compute_alpha(xs[columns], ys[rows])
        if (face_alpha * subject_face_alpha[window]).max() > self._config.min_overlap_alpha:
            kind = _OverlapKind.FACE
        elif (face_alpha * core_alpha[window]).max() > self._config.min_overlap_alpha:
            kind = _OverlapKind.BODY
        else:
            kind = _OverlapKind.EDGE
        return _Overlap(mask, kind, window, face_alpha)

    def _build_ellipse(self, face_box: Box, scale: float) -> Superellipse:
        return build_face_ellipse(face_box, scale, self._head_config)

    def _build_core_shapes(self, face_box: Box) -> list[Superellipse]:
        x1, y1, x2, y2 = face_box
        x, y, width, height = (x1 + x2) / 2, (y1 + y2) / 2, x2 - x1, y2 - y1
        feather = self._config.core_feather_face_widths * width
        return [
            Superellipse((x, y + offset_y * height), (rx * width, ry * height), feather, exponent)
            for offset_y, rx, ry, exponent in self._config.core_parts
        ]

    def _has_nearby_mask(self, face_box: Box, masks: list[HeadMask], frame_size: Size) -> bool:
        config = self._config
        x1, y1, x2, y2 = compute_crop_box(face_box, frame_size, config.propagation.person_mask)
        body_box = expand_face_box(face_box, config.body_box_face_sizes)
        is_on_screen = x1 < x2 and y1 < y2
        return is_on_screen and any(has_overlap(mask.shape.bounds, body_box) for mask in masks)

    def _compute_paint_box(self, mask: HeadMask) -> Box:
        """Return the box that compositing `mask` may modify."""
        x1, y1, x2, y2 = mask.shape.bounds
        if mask.style == "sticker":
            margin = mask.shape.ry  # a sticker can be much wider than the head
        else:
            margin = self._config.paint_margin_feathers * mask.shape.feather
        return x1 - margin, y1 - margin, x2 + margin, y2 + margin

    def _find_covered_boxes(
        self, face_box: Box, person_mask: PropagatedMask | None, paint_boxes: list[Box]
    ) -> list[Box]:
        """Return the parts of a subject that lie in `paint_boxes`."""
        scale = self._config.subject_face_scale if person_mask else self._config.subject_head_scale
        head_box = self._build_ellipse(face_box, scale).bounds
        boxes = [_intersect(box, head_box) for box in paint_boxes if has_overlap(box, head_box)]
        if person_mask:
            boxes += [overlap for box in paint_boxes if (overlap := person_mask.find_overlap(box))]
        return boxes


def save_clear_regions(frame_planes: FramePlanes, clear_boxes: list[Box]) -> list[SavedRegion]:
    """Return hard-edged regions that restore `clear_boxes` of `frame_planes`."""
    regions = []
    for x1, y1, x2, y2 in clear_boxes:
        if roi := PlaneRoi(frame_planes, (x1, y1, x2, y2)):
            xs, ys = roi.compute_cell_centers(roi.size)
            is_inside = ((xs > x1) & (xs < x2)) & ((ys > y1) & (ys < y2))[:, None]
            regions.append(SavedRegion(roi, roi.copy_pixels(), is_inside))
    return regions


def _can_be_in_front(hidden_box: Box, subject_box: Box, config: OcclusionConfig) -> bool:
    min_size = config.min_foreground_size_ratio * compute_face_size(subject_box)
    return compute_face_size(hidden_box) >= min_size


def _rasterize_shapes(shapes: list[Superellipse], xs: Array, ys: Array) -> Array:
    """Return the maximum alpha of `shapes` on the grid, evaluating each only within its bounds."""
    alpha = np.zeros((len(ys), len(xs)), np.float32)
    for shape in shapes:
        rows, columns = _find_window(shape.bounds, xs, ys)
        if (target := alpha[rows, columns]).size:
            np.maximum(target, shape.compute_alpha(xs[columns], ys[rows]), out=target)
    return alpha


def _intersect(a: Box, b: Box) -> Box:
    return max(a[0], b[0]), max(a[1], b[1]), min(a[2], b[2]), min(a[3], b[3])


def _find_window(box: Box, xs: Array, ys: Array) -> Window:
    x1, y1, x2, y2 = box
    return slice(*ys.searchsorted((y1, y2))), slice(*xs.searchsorted((x1, x2)))
