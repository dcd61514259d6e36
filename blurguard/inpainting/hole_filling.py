"""Fills a hole with background from reference frames, and interpolates what none of them shows."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import hypot

import cv2
import numpy as np

from blurguard.inpainting.alignment import (
    ALIGNED_DIFFERENCE_LEVELS,
    FLOW_CELL_PX,
    IDENTITY,
    build_resize_matrix,
    estimate_residual_flow,
    interpolate_unknown,
    warp,
)
from blurguard.inpainting.reference_frames import ReferenceFrame
from blurguard.media.frame import downscale
from blurguard.segmentation.roi import blend_plane
from blurguard.utils.geometry import Array, Size, as_float32, get_image_size

# Lengths are in pixels at the work size, and levels are 8-bit gray levels.
CONTEXT_PX = 24  # around a hole, on which sources are aligned and exposure-matched
MAX_SOURCE_COUNT = 7
COVERAGE_SOURCE_COUNT = 2  # the last sources are selected by coverage alone
MIN_GAIN_FRACTION = 0.015  # of a hole; a source that adds less is not worth its cost
COARSE_CELL_PX = 4  # the grid on which sources are selected and colors matched
GOOD_FIT_LEVELS = 5.0
BLUR_SIGMA_PX_PER_LEVEL = 0.15  # of mismatch
MAX_BLUR_SIGMA_PX = 2.5
BLUR_RAMP_PX = 8  # inward from the hole's border
TIME_SCALE_SECONDS = 0.2  # a source further away in time must cover more to be selected
STEADY_TIME_SCALE_SECONDS = 1.0  # the same, for a steady camera
TIME_BIAS_SECONDS = 0.3  # added to each offset when earlier and later sources are weighted
MIX_KERNEL_PX = (5, 5)
PASTE_KERNEL_PX = (7, 7)
# Texture is the difference between these two box blurs.
FINE_KERNEL_PX = (3, 3)
BROAD_KERNEL_PX = (15, 15)
OTHER_PEOPLE_CONFIDENCE = 1e-4  # in their colors, against 1 for the background's
PARALLAX_ITERATIONS = 3
OUTLIER_MEDIANS = 2  # the exposure error at which a sample has half weight
OUTLIER_EXPONENT = 4
EXPOSURE_CONFIDENCE = 0.1  # low, so that the correction is smooth


@dataclass(frozen=True)
class FillSource:
    reference: ReferenceFrame
    matrix: Array  # the homography from the target frame to `reference`
    offset_seconds: float  # positive if later than the target frame
    steady: bool  # whether distant frames align as well as near ones

    @property
    def priority(self) -> float:
        return 1 / hypot(
            1,
            self.offset_seconds
            / (STEADY_TIME_SCALE_SECONDS if self.steady else TIME_SCALE_SECONDS),
        )


@dataclass(frozen=True)
class FillQuality:
    """Measurements of a finished fill."""

    unseen_px: int  # work pixels of background that no frame showed
    mismatch: float  # gray levels between the sources and the hole's border
    texture: float  # the border's contrast, which a smooth fill would lack


@dataclass(frozen=True)
class _Roi:
    """A rectangle of the work image."""

    left: int
    top: int
    size: Size
    frame: Size

    @classmethod
    def from_points(cls, marked: Array, frame: Size) -> "_Roi":
        """Return the bounds of `marked`, a mask or a point list, plus `CONTEXT_PX`."""
        x, y, width, height = cv2.boundingRect(marked)
        left, top = max(x - CONTEXT_PX, 0), max(y - CONTEXT_PX, 0)
        right, bottom = (
            min(x + width + CONTEXT_PX, frame[0]),
            min(y + height + CONTEXT_PX, frame[1]),
        )
        return cls(left, top, (right - left, bottom - top), frame)

    @property
    def coarse(self) -> Size:
        return max(self.size[0] // COARSE_CELL_PX, 2), max(self.size[1] // COARSE_CELL_PX, 2)

    def _get_slices(self, plane: Array) -> tuple[slice, slice]:
        scale_x, scale_y = plane.shape[1] / self.frame[0], plane.shape[0] / self.frame[1]
        right, bottom = self.left + self.size[0], self.top + self.size[1]
        rows = slice(round(self.top * scale_y), round(bottom * scale_y))
        return rows, slice(round(self.left * scale_x), round(right * scale_x))

    def crop(self, plane: Array) -> Array:
        """Return this rectangle of `plane`, which covers the frame at any resolution."""
        return plane[self._get_slices(plane)]

    def to_work(self, plane: Array) -> Array:
        """Return the homography from `crop(plane)` to the work image."""
        rows, columns = self._get_slices(plane)
        corner = np.array([[1, 0, columns.start], [0, 1, rows.start], [0, 0, 1]])
        return build_resize_matrix(get_image_size(plane), self.frame) @ corner


def fill_hole(
    gray: Array, hole: Array, background: Array, planes: list[Array], sources: Sequence[FillSource]
) -> FillQuality:
    """Fill the mask `hole` of `planes` in place from `sources`, and return the fill's quality.

    `gray`, `hole` and `background` are at the work size. A poor fit is mixed with sources from
    the opposite direction in time, whose parallax errors have the opposite sign. The mix also
    avoids a jump from later to earlier sources as a person passes.
    """
    first = _Hole(gray, hole, background)
    filled = first.fill(planes, sources)
    if filled.mismatch > GOOD_FIT_LEVELS:
        second, others = (
            _Hole(gray, hole, background),
            [np.array(plane, order="C") for plane in planes],
        )
        opposite = [
            source for source in sources if source.offset_seconds * first.offset_seconds < 0
        ]
        misfit = second.fill(others, opposite, interpolate=False).mismatch
        first_cost = np.square(filled.mismatch * (TIME_BIAS_SECONDS + abs(first.offset_seconds)))
        second_cost = np.square(misfit * (TIME_BIAS_SECONDS + abs(second.offset_seconds)))
        shown = cv2.blur(cv2.erode(~second.missing, None, iterations=2), MIX_KERNEL_PX)
        alpha = cv2.convertScaleAbs(shown, alpha=first_cost / (first_cost + second_cost))
        for plane, other in zip(planes, others, strict=True):
            _blend(first.roi.crop(plane), first.roi.crop(other), first.roi.crop(alpha))
        _blur_mismatch(
            planes, first.roi, hole, BLUR_SIGMA_PX_PER_LEVEL * (filled.mismatch - GOOD_FIT_LEVELS)
        )
    return filled


def _blur_mismatch(planes: list[Array], roi: _Roi, hole: Array, sigma: float) -> None:
    """Misaligned detail flickers, so blur it, increasingly with the distance from the border."""
    depth = cv2.distanceTransform(roi.crop(hole), cv2.DIST_L2, 3)
    alpha = cv2.convertScaleAbs(depth, alpha=255 / BLUR_RAMP_PX)
    for plane in planes:
        view, scale = roi.crop(plane), plane.shape[1] / roi.frame[0]
        _blend(view, cv2.GaussianBlur(view, (0, 0), min(sigma, MAX_BLUR_SIGMA_PX) * scale), alpha)


class _Hole:
    """Masks are at the work size; planes may be any size."""

    def __init__(self, gray: Array, hole: Array, background: Array) -> None:
        self._gray = gray.copy()  # updated by each source, so that the next aligns with it
        self._border = background & ~hole
        self._known = self._border.copy()
        self.missing = hole.copy()
        self.offset_seconds = 0.0  # of the first selected source
        self._frame: Size = gray.shape[1], gray.shape[0]
        self.roi = _Roi.from_points(hole, self._frame)

    def fill(
        self, planes: list[Array], sources: Sequence[FillSource], interpolate: bool = True
    ) -> FillQuality:
        """Replace the hole's pixels in `planes`. Unless `interpolate`, unseen ones remain."""
        roi = self.roi
        band = cv2.absdiff(
            cv2.blur(roi.crop(self._gray), FINE_KERNEL_PX),
            cv2.blur(roi.crop(self._gray), BROAD_KERNEL_PX),
        )
        texture = cv2.mean(band, cv2.erode(roi.crop(self._border), None, iterations=7))[0]
        chosen = self._select_sources(sources)
        self.offset_seconds = chosen[0][0].offset_seconds if chosen else 0
        mismatches = [
            self._copy_source(planes, source, source_roi) for source, source_roi in chosen
        ]
        unseen_px = cv2.countNonZero(self.missing)
        if unseen_px and interpolate:
            self._interpolate_missing(planes, _Roi.from_points(self.missing, self._frame))
        values, counts = np.array([*mismatches, (0, 1)]).T
        return FillQuality(unseen_px, float(values @ counts / counts.sum()), texture)

    def _select_sources(self, sources: Sequence[FillSource]) -> list[tuple[FillSource, _Roi]]:
        """Greedily select nearby sources for maximum coverage, each with the ROI that it fills."""
        roi = self.roi
        from_coarse = roi.to_work(self._gray) @ build_resize_matrix(roi.coarse, roi.size)
        needed = cv2.resize(roi.crop(self.missing), roi.coarse, interpolation=cv2.INTER_AREA) > 0
        cell_points = np.argwhere(needed)[:, ::-1] * np.divide(roi.size, roi.coarse) + (
            roi.left,
            roi.top,
        )
        masks = [
            warp(
                candidate.reference.background,
                candidate.matrix @ from_coarse,
                roi.coarse,
                mask=True,
            )
            for candidate in sources
        ]
        shown = np.array([cv2.erode(mask, None)[needed] > 0 for mask in masks])
        priority = np.array([source.priority for source in sources])
        chosen: list[tuple[FillSource, _Roi]] = []
        while len(chosen) < MAX_SOURCE_COUNT and shown.any():
            gains = shown.sum(axis=1)
            gains[gains < MIN_GAIN_FRACTION * needed.sum()] = 0
            if not gains.any():
                break
            last = len(chosen) >= MAX_SOURCE_COUNT - COVERAGE_SOURCE_COUNT
            best = int((gains * (1 if last else priority)).argmax())
            chosen.append(
                (sources[best], _Roi.from_points(as_float32(cell_points[shown[best]]), self._frame))
            )
            shown, cell_points = shown[:, ~shown[best]], cell_points[~shown[best]]
        return chosen

    def _copy_source(self, planes: list[Array], source: FillSource, roi: _Roi) -> tuple[float, int]:
        """Copy what `source` shows of `roi`. Return its mismatch and its pixel count."""
        target, known, missing = (
            roi.crop(view) for view in (self._gray, self._known, self.missing)
        )
        gray, usable, flow = self._align_source(source, roi)
        overlap, taken = usable & known, usable & missing
        exposure_offset = cv2.mean(target, overlap)[0] - cv2.mean(gray, overlap)[0]
        mismatch = cv2.mean(cv2.absdiff(target, cv2.add(gray, exposure_offset)), overlap)[0]

        views, sampled = [roi.crop(plane) for plane in planes], []
        for plane, view, source_pixels in zip(planes, views, source.reference.planes, strict=True):
            to_source = (
                build_resize_matrix(self._frame, get_image_size(source_pixels))
                @ source.matrix
                @ roi.to_work(plane)
            )
            sampled.append(_sample(source_pixels, to_source, get_image_size(view), flow))
        offsets = _estimate_exposure_offsets(views, sampled, overlap, roi.coarse)
        # The blend fades out over known background, never over the person.
        alpha = cv2.blur(taken, PASTE_KERNEL_PX) & overlap | taken
        for index, (view, source_pixels) in enumerate(zip(views, sampled, strict=True)):
            offset = cv2.resize(offsets[..., index], get_image_size(view))
            _blend(view, _round_samples(offset, view, source_pixels), alpha)
        cv2.copyTo(gray, taken, target)
        known |= taken
        missing &= ~taken
        return mismatch, cv2.countNonZero(taken)

    def _align_source(self, source: FillSource, roi: _Roi) -> tuple[Array, Array, Array | None]:
        """Return the source's gray image and background mask in `roi`, and the flow applied."""
        reference, matrix = source.reference, source.matrix @ roi.to_work(self._gray)
        target, known = roi.crop(self._gray), roi.crop(self._known)

        def warp_source(flow: Array | None) -> tuple[Array, Array, Array | None]:
            gray = _sample(reference.gray, matrix, roi.size, flow)
            return gray, _sample(reference.background, matrix, roi.size, flow, mask=True), flow

        gray, usable, flow = warp_source(None)
        misfit = cv2.mean(cv2.absdiff(target, gray), usable & known)[0]
        is_static = np.array_equal(source.matrix, IDENTITY)  # any flow would be noise
        if misfit < (GOOD_FIT_LEVELS if is_static else ALIGNED_DIFFERENCE_LEVELS):
            return gray, usable, flow
        # Inside the hole, only the source's drift reveals depth; the border then corrects it.
        if misfit > GOOD_FIT_LEVELS and reference.drift is not None:
            gray, usable, flow = warp_source(
                _estimate_parallax(reference.drift, matrix, roi, source.offset_seconds)
            )
        if (more := estimate_residual_flow(target, gray, usable & known)) is not None:
            return warp_source(more if flow is None else flow + more)
        return gray, usable, flow

    def _interpolate_missing(self, planes: list[Array], roi: _Roi) -> None:
        """Fill with a smooth membrane, which varies between frames only as its border does."""
        views, missing = [roi.crop(plane) for plane in planes], roi.crop(self.missing)
        half = max(roi.size[0] // 2, 1), max(roi.size[1] // 2, 1)
        known, outside_hole = (
            cv2.erode(cv2.resize(mask, half), None) == 255
            for mask in (roi.crop(self._known), ~missing)
        )
        # In a crowd there may be no background at all, so fall back to other people's colors.
        confidence = as_float32(np.maximum(known, OTHER_PEOPLE_CONFIDENCE * outside_hole))
        smooth = interpolate_unknown(
            np.dstack([cv2.resize(view, half) for view in views]).astype(np.float32), confidence
        )
        for index, view in enumerate(views):
            _blend(
                view,
                _round_samples(cv2.resize(smooth[..., index], get_image_size(view)), view),
                missing,
            )


def _estimate_parallax(drift: Array, matrix: Array, roi: _Roi, seconds: float) -> Array:
    """Return each cell's displacement in a source `seconds` away, at constant `drift`."""
    cells = max(roi.size[0] // FLOW_CELL_PX, 1), max(roi.size[1] // FLOW_CELL_PX, 1)
    to_drift = build_resize_matrix(roi.frame, get_image_size(drift)) @ matrix
    scale, flow = as_float32(seconds / np.array(roi.size)), None
    for _ in range(PARALLAX_ITERATIONS):  # `drift` is indexed by source position, so iterate
        flow = _sample(drift, to_drift @ build_resize_matrix(cells, roi.size), cells, flow) * scale
    assert flow is not None
    return flow


def _blend(view: Array, foreground: Array, alpha: Array) -> None:
    """`alpha` is from 0 to 255, and of any size."""
    weight = cv2.resize(alpha, get_image_size(view))
    if view.dtype != np.uint8:
        weight = weight.astype(view.dtype) * 257
    view[:] = blend_plane(foreground, view, weight, ~weight)


def _round_samples(values: Array, like: Array, base: Array | float = 0.0) -> Array:
    """Return `values` plus `base`, rounded to the dtype of `like`."""
    return cv2.add(values, base, dtype=cv2.CV_8U if like.dtype == np.uint8 else cv2.CV_16U)


def _sample(
    image: Array, matrix: Array, size: tuple[int, ...], flow: Array | None, mask: bool = False
) -> Array:
    """Warp `image` by `matrix`, after a coarse `flow` in fractions of `size`."""
    if flow is None:
        return warp(image, matrix, size, mask)
    rows, columns = flow.shape[:2]
    # Pad by one cell, so that upscaling the map does not flatten its edges.
    xs, ys = ((np.arange(-1, count + 1) + 0.5) / count for count in (columns, rows))
    fractions = np.dstack(np.meshgrid(xs, ys)) + cv2.copyMakeBorder(
        flow, 1, 1, 1, 1, cv2.BORDER_REPLICATE
    )
    points = cv2.perspectiveTransform(as_float32(fractions * size - 0.5), matrix)
    to_cells = np.array([[1, 0, 1], [0, 1, 1], [0, 0, 1]]) @ build_resize_matrix(
        size, (columns, rows)
    )
    points = cv2.warpAffine(
        points, to_cells[:2], size, flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    )
    sampling = (
        (cv2.INTER_NEAREST, None, cv2.BORDER_CONSTANT)
        if mask
        else (cv2.INTER_LINEAR, None, cv2.BORDER_REPLICATE)
    )
    return cv2.remap(image, points, None, *sampling)


def _estimate_exposure_offsets(
    target: list[Array], source_pixels: list[Array], overlap: Array, coarse: Size
) -> Array:
    """Return a smooth correction for a source. Large differences are motion, not lighting."""
    gaps = np.dstack(
        [
            cv2.subtract(downscale(a, coarse), downscale(b, coarse), dtype=cv2.CV_32F)
            for a, b in zip(target, source_pixels, strict=True)
        ]
    )
    clean = cv2.erode(downscale(overlap, coarse), None) == 255
    if not clean.any():
        return np.zeros_like(gaps)
    median = np.median(gaps[clean], axis=0)
    error = np.abs(gaps - median) @ np.ones(len(median), np.float32)
    tolerance = OUTLIER_MEDIANS * np.median(error[clean]) + 1
    weight = clean / (1 + cv2.pow(error / tolerance, OUTLIER_EXPONENT))
    return median + interpolate_unknown(gaps - median, as_float32(EXPOSURE_CONFIDENCE * weight))
