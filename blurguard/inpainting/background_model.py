"""The background for `only_subjects`: each pixel's temporal median over several seconds."""

from dataclasses import dataclass

import cv2
import numpy as np

from blurguard.inpainting.alignment import (
    build_resize_matrix,
    estimate_homography,
    interpolate_unknown,
    warp,
)
from blurguard.inpainting.feasibility import TRIAL_INTERVAL_SECONDS, iter_trial_frames
from blurguard.inpainting.reference_frames import (
    ReferenceFrame,
    ReferenceFrameBuilder,
    ReferenceFrameOptions,
)
from blurguard.inpainting.sliding_window import SlidingWindow
from blurguard.media.frame import FramePlanes, MediaSource
from blurguard.plan.plan import Plan
from blurguard.progress import FractionCallback
from blurguard.utils.geometry import Array, as_float32, get_image_size

SAMPLE_COUNT = 15
SPACING_FACTOR = 3  # times the default reference frame interval, window radius and trial interval
BAND_ROWS = 128  # processed at once, to bound memory
BLUR_GRID_CELLS = 28  # along the image's longer side: too coarse to identify any face
BLUR_CELL_CONFIDENCE = 0.5  # of a cell that contains no subject
# A model is usable if this fraction of the background matches across frames within the tolerance.
MIN_INLIER_FRACTION = 0.8
INLIER_TOLERANCE_LEVELS = 10
INLIER_PERCENTILE = 20  # of a shot's trials, which tolerates a few outliers
MIN_OFFSET_SECONDS = 0.4  # nearer frames match under any camera motion
COMPARISON_STRIDE_PX = 7
EXPOSURE_STRIDE_PX = 16  # between the samples that match a model's exposure to the frame's
VISIBLE_WEIGHT = 40.0  # per mask level, against 1 where a model's border is only replicated
MIN_LAYER_WEIGHT = 1e-3  # a model that has faded out still fills what the other does not cover
INVALID_SAMPLE = np.int32(2**20)  # sorts after any sample


@dataclass(frozen=True)
class BackgroundModel:
    reference: ReferenceFrame
    planes: list[Array]

    def warp_to_frame(self, to_reference: Array, template: list[Array]) -> list[Array]:
        work_size = get_image_size(self.reference.gray)
        return [
            warp(
                plane,
                build_resize_matrix(work_size, get_image_size(plane))
                @ to_reference
                @ build_resize_matrix(get_image_size(other), work_size),
                get_image_size(other),
            )
            for plane, other in zip(self.planes, template, strict=True)
        ]


@dataclass(frozen=True)
class BackgroundLayer:
    model: BackgroundModel
    initial_matrix: Array  # the homography from the frame to the model
    weight: float


def open_background_window(media: MediaSource, plan: Plan, with_planes: bool) -> SlidingWindow:
    """Return a long, sparse window over `media`, so that the median drops standing people too."""
    builder = ReferenceFrameBuilder(
        plan, ReferenceFrameOptions(frozenset(), with_planes, spacing=SPACING_FACTOR)
    )
    return SlidingWindow(builder.iter_reference_frames(media), media.size, SPACING_FACTOR)


def blend_background_layers(
    frame_planes: FramePlanes, gray: Array, layers: list[BackgroundLayer]
) -> list[Array]:
    """Return two `layers` blended by weight and coverage, as planes at the frame's exposure."""
    seen, weights = [], []
    for layer in layers:
        reference = layer.model.reference
        to_reference = np.linalg.inv(
            estimate_homography(
                reference.gray, reference.corners, gray, np.linalg.inv(layer.initial_matrix)
            )
        )
        shown = warp(np.full_like(gray, 255), to_reference, get_image_size(gray), True)
        seen.append(layer.model.warp_to_frame(to_reference, frame_planes.planes))
        weights.append(as_float32((VISIBLE_WEIGHT * shown + 1) * (layer.weight + MIN_LAYER_WEIGHT)))
    planes = []
    for plane, early, late in zip(frame_planes.planes, *seen, strict=True):
        mixed = cv2.blendLinear(
            as_float32(early),
            as_float32(late),
            *(cv2.resize(weight, get_image_size(plane)) for weight in weights),
        )
        sampled = np.s_[::EXPOSURE_STRIDE_PX, ::EXPOSURE_STRIDE_PX]
        planes.append(
            np.clip(mixed + np.median(plane[sampled] - mixed[sampled]), 0, frame_planes.max_value)
        )
    return planes


def _select_samples(
    window: SlidingWindow, anchor: ReferenceFrame
) -> list[tuple[ReferenceFrame, Array]]:
    aligned = sorted(window.find_aligned_references(anchor), key=lambda entry: entry.reference.pts)
    spread = np.unique(np.linspace(0, len(aligned) - 1, SAMPLE_COUNT).round().astype(int))
    # Chained homographies drift, and the median of misaligned images is blurred.
    return [
        (reference, estimate_homography(anchor.gray, anchor.corners, reference.gray, matrix))
        for reference, matrix in (aligned[n] for n in spread)
    ]


def _compute_masked_median(
    images: list[Array], masks: list[Array], matrices: list[Array], template: Array
) -> tuple[Array, Array]:
    """Return each pixel's median over the samples within `masks`, and where any exists."""
    height, width = template.shape
    work_size = masks[0].shape[::-1]
    median, seen = np.zeros_like(template), np.zeros(template.shape, bool)
    for top in range(0, height, BAND_ROWS):
        size = (width, min(BAND_ROWS, height - top))
        from_band = build_resize_matrix((width, height), work_size) @ np.array(
            [[1, 0, 0], [0, 1, top], [0, 0, 1]]
        )
        values = np.stack(
            [
                warp(
                    image,
                    build_resize_matrix(work_size, get_image_size(image)) @ matrix @ from_band,
                    size,
                )
                for image, matrix in zip(images, matrices, strict=True)
            ],
            axis=-1,
        )
        usable = (
            np.stack(
                [
                    warp(mask, matrix @ from_band, size, True)
                    for mask, matrix in zip(masks, matrices, strict=True)
                ],
                axis=-1,
            )
            > 0
        )
        ordered = np.sort(np.where(usable, values, INVALID_SAMPLE), axis=-1)
        count = usable.sum(axis=-1, keepdims=True)
        median[top : top + BAND_ROWS] = np.take_along_axis(
            ordered, np.maximum(count - 1, 0) // 2, -1
        )[..., 0]
        seen[top : top + BAND_ROWS] = count[..., 0] > 0
    return median, seen


def build_background_model(window: SlidingWindow, anchor: ReferenceFrame) -> BackgroundModel:
    """Return the median of the frames in `window`, aligned to `anchor`."""
    references, matrices = map(list, zip(*_select_samples(window, anchor), strict=True))
    planes = []
    for index, template in enumerate(anchor.planes):
        median, seen = _compute_masked_median(
            [reference.planes[index] for reference in references],
            [reference.background for reference in references],
            matrices,
            template,
        )
        if not seen.all():
            median = np.where(
                seen,
                median,
                interpolate_unknown(as_float32(median), as_float32(seen))[..., 0] + 0.5,
            )
        planes.append(median.astype(template.dtype))
    return BackgroundModel(anchor, planes)


def find_static_shots(
    media: MediaSource, plan: Plan, report_progress: FractionCallback
) -> set[int]:
    """Return the indexes of the shots whose camera is stable enough for a background model."""
    inlier_fractions: dict[int, list[float]] = {}
    window = open_background_window(media, plan, with_planes=False)
    for anchor, is_due in iter_trial_frames(
        window, plan, SPACING_FACTOR * TRIAL_INTERVAL_SECONDS, report_progress
    ):
        if not is_due:
            continue
        fractions = [0.0]
        others = [
            (reference, matrix)
            for reference, matrix in _select_samples(window, anchor)
            if abs(reference.seconds - anchor.seconds) > MIN_OFFSET_SECONDS
        ]
        if others:
            fractions = []
        for reference, matrix in others:
            size = get_image_size(anchor.gray)
            compared = warp(reference.background, matrix, size, True) & anchor.background
            difference = np.int16(warp(reference.gray, matrix, size)) - anchor.gray
            gaps = difference[compared > 0][::COMPARISON_STRIDE_PX]
            fractions.append(
                float((np.abs(gaps - np.median(gaps)) < INLIER_TOLERANCE_LEVELS).mean())
                if len(gaps)
                else 0
            )
        inlier_fractions.setdefault(anchor.shot, []).append(float(np.median(fractions)))
    return {
        shot
        for shot, fractions in inlier_fractions.items()
        if np.percentile(fractions, INLIER_PERCENTILE) > MIN_INLIER_FRACTION
    }


def blur_background(frame_planes: FramePlanes, subjects: Array) -> list[Array]:
    """Return `frame_planes` blurred to broad colors, ignoring pixels in the mask `subjects`."""
    cells = (
        np.maximum(
            np.round(np.divide(frame_planes.size, max(frame_planes.size)) * BLUR_GRID_CELLS), 2
        )
        .astype(int)
        .tolist()
    )
    small = np.dstack(
        [cv2.resize(plane, cells, interpolation=cv2.INTER_AREA) for plane in frame_planes.planes]
    )
    clear = 1 - cv2.resize(subjects, cells, interpolation=cv2.INTER_AREA) / as_float32(256)
    smooth = interpolate_unknown(as_float32(small), BLUR_CELL_CONFIDENCE * clear**2)
    smooth = np.atleast_3d(cv2.GaussianBlur(cv2.resize(smooth, None, fx=4, fy=4), (0, 0), sigmaX=2))
    return [
        cv2.resize(smooth[..., index], get_image_size(plane))
        for index, plane in enumerate(frame_planes.planes)
    ]
