"""Tracks a user-drawn box forward and backward through a video, with a confidence per frame.

Median optical flow proposes a shift and a scale. Template matching then corrects the shift, because
flow alone drifts onto the background, and the correlation of that match gives the confidence.
"""

from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np

from blurguard.media.frame import MediaSource
from blurguard.progress import FractionCallback, discard_progress
from blurguard.utils.geometry import (
    Array,
    Box,
    Size,
    as_float32,
    compute_box_dimensions,
    compute_box_scale,
    compute_box_sizes,
    compute_centers,
    compute_fraction_inside,
    compute_norms,
    fit_size,
    get_image_size,
    make_boxes,
)

TEMPLATE_SIDE_PX = 32
_GAUSSIAN = cv2.getGaussianKernel(TEMPLATE_SIDE_PX, TEMPLATE_SIDE_PX / 3)
_TEMPLATE_WEIGHTS = as_float32(_GAUSSIAN @ _GAUSSIAN.T / _GAUSSIAN.max() ** 2)

_Images = Generator[tuple[int, Array], None, None]  # (pts, BGR image)


@dataclass(frozen=True)
class BoxTrackerConfig:
    """Tunables of `track_box`. Costs are subtracted from a correlation."""

    max_image_pixels: int = 960 * 540
    sample_interval_seconds: float = 0.03
    backward_chunk_seconds: float = 2.0  # decoded at a time
    timeout_seconds: float = 2.0  # after this, a lost box stays where it was last confident
    min_visible_fraction: float = 0.02  # of the box; with less, it has left the frame
    mostly_visible_fraction: float = 0.75  # with more, its template is usable

    # Median flow.
    grid_points_per_side: int = 9
    grid_fraction: float = 0.8  # of the box, whose border is mostly background
    flow_window_px: int = 11
    max_pyramid_level: int = 4
    max_forward_backward_error_px: float = 1.5
    min_flow_points: int = 8
    zoom_range: tuple[float, float] = (0.9, 1.1)  # per frame
    min_template_deviation_levels: float = 3.0  # a flatter template is textureless
    textureless_context_box_sizes: int = 4  # the area whose flow moves a textureless box

    # Template matching. Pixels are the template's.
    zoom_candidates: tuple[float, ...] = (1, 0.95, 1.05)  # relative to the flow's zoom
    zoom_cost: float = 0.005  # so that noise does not change the size
    search_radius_px: int = 24
    lost_search_radius_px: int = 64
    distance_cost_per_px: float = 0.004  # from where the flow points
    deviation_cost_per_box_size: float = 0.1  # from the constant-velocity prediction
    small_deviation_box_sizes: float = 0.25  # a larger one needs a better correlation
    template_learning_rate: float = 0.25
    min_correlation: float = 0.5  # for a small deviation
    min_recovery_correlation: float = 0.65  # for a box that is lost or at rest
    min_deviating_correlation: float = 0.8  # for a moving box with a large deviation
    min_initial_correlation: float = 0.3  # between the learned and the drawn template


DEFAULT_BOX_TRACKER_CONFIG = BoxTrackerConfig()


class TrackedBox(NamedTuple):
    """The position of a tracked box in one frame."""

    pts: int
    box: Array
    is_confident: bool


class _Motion(NamedTuple):
    shift: Array
    zoom: float


class _Match(NamedTuple):
    score: float
    box: Array


def track_box(
    media: MediaSource,
    pts: int,
    box: Box,
    pts_range: tuple[int, int],
    report: FractionCallback = discard_progress,
    config: BoxTrackerConfig = DEFAULT_BOX_TRACKER_CONFIG,
) -> list[TrackedBox]:
    """Return the path of `box`, drawn at `pts` in the pixels of `media`, sorted by pts.

    It extends to both ends of the inclusive `pts_range`, unless the box leaves the frame. A lost
    box continues to the end as not confident, so that a mask never vanishes without notice.
    """
    first_pts, last_pts = pts_range
    size = fit_size(media.size, config.max_image_pixels)
    scale = compute_box_scale(media.size, size)
    timeout_pts = round(config.timeout_seconds / media.time_base)
    path = {pts: TrackedBox(pts, np.array(box, float), True)}
    completed_pts = 0
    for images, end_pts in (
        (_iter_images_forward(media, size, pts, last_pts, config), last_pts),
        (_iter_images_backward(media, size, first_pts, pts, config), first_pts),
    ):
        with closing(images):
            for tracked in _track_images(images, scale * box, end_pts, timeout_pts, config):
                path[tracked.pts] = tracked._replace(box=tracked.box / scale)
                report((completed_pts + abs(tracked.pts - pts)) / max(last_pts - first_pts, 1))
        completed_pts += abs(end_pts - pts)
    return [path[key] for key in sorted(path)]


class BoxTracker:
    """Tracks one box through successive BGR images."""

    def __init__(self, image: Array, box: Array, config: BoxTrackerConfig) -> None:
        self.box = box
        self.is_locked = True  # the latest image matched
        self._config = config
        self._gray = cv2.cvtColor(image, cv2.COLOR_BGR2GRAY)
        self._velocity = np.zeros(2)  # pixels per image
        self._template = self._initial_template = _sample_patch(image, box)
        self._has_full_template = self._is_mostly_visible(box)

    def advance(self, image: Array) -> None:
        """Update `box` and `is_locked` for the next `image`."""
        config = self._config
        gray = cv2.cvtColor(image, cv2.COLOR_BGR2GRAY)
        is_textureless = self._is_textureless(self._template)
        center, dimensions = compute_centers(self.box), compute_box_dimensions(self.box)
        motion = None
        if self.is_locked or is_textureless:  # the flow in a lost box is that of its occluder
            context = config.textureless_context_box_sizes if is_textureless else 1
            flow_box = make_boxes(center, dimensions * context)
            motion = _estimate_median_flow(self._gray, gray, flow_box, config)
        shift, zoom = motion or _Motion(self._velocity, 1)
        predicted_box = make_boxes(center + shift, dimensions * zoom)

        if is_textureless or (motion and not self._is_mostly_visible(predicted_box)):
            box, is_locked = predicted_box, motion is not None
        elif not self._has_full_template and motion:  # the target has come into view
            box, is_locked, self._has_full_template = predicted_box, True, True
            self._template = self._initial_template = _sample_patch(image, box)
        else:
            box, is_locked = self._search_template(image, predicted_box, motion is not None)
        if is_locked and self.is_locked:
            self._velocity = compute_centers(box) - center
        self.box, self.is_locked, self._gray = box, is_locked, gray

    @property
    def is_confident(self) -> bool:
        """Whether the box is locked, and has not drifted gradually onto something else."""
        return self.is_locked and (
            self._is_textureless(self._initial_template)
            or _correlate(self._template, self._initial_template).max()
            > self._config.min_initial_correlation
        )

    def _is_textureless(self, template: Array) -> bool:
        return template.std(axis=(0, 1)).max() < self._config.min_template_deviation_levels

    def _is_mostly_visible(self, box: Array) -> bool:
        fraction = compute_fraction_inside(box, get_image_size(self._gray))
        return bool(fraction > self._config.mostly_visible_fraction)

    def _search_template(
        self, image: Array, predicted_box: Array, has_flow: bool
    ) -> tuple[Array, bool]:
        """Return the new box, and whether it matches. A match also updates the template."""
        config = self._config
        radius_px = config.search_radius_px if self.is_locked else config.lost_search_radius_px
        # Against a fast background, the flow is the background's, and constant velocity is better.
        extrapolated_box = self.box + np.tile(self._velocity, 2)
        seeds = [predicted_box, extrapolated_box] if has_flow else [predicted_box]
        matches = [
            self._match_template(image, seed, zoom, radius_px)
            for seed in seeds
            for zoom in config.zoom_candidates
        ]

        def measure_deviation(box: Array) -> float:
            distance = compute_norms(compute_centers(box) - compute_centers(extrapolated_box))
            return float(distance / compute_box_sizes(box))

        cost = config.deviation_cost_per_box_size
        score, box = max(matches, key=lambda item: item.score - cost * measure_deviation(item.box))
        if self.is_locked and measure_deviation(box) < config.small_deviation_box_sizes:
            min_score = config.min_correlation
        elif self.is_locked and self._velocity.any():
            # An abrupt stop or turn is more likely an object that passes in front.
            min_score = config.min_deviating_correlation
        else:
            min_score = config.min_recovery_correlation
        if score < min_score:
            return extrapolated_box, False
        change = _sample_patch(image, box) - self._template
        self._template = as_float32(self._template + config.template_learning_rate * change)
        return box, True

    def _match_template(self, image: Array, seed: Array, zoom: float, radius_px: int) -> _Match:
        config = self._config
        seed_center, dimensions = compute_centers(seed), compute_box_dimensions(seed) * zoom
        search_area = _sample_patch(image, make_boxes(seed_center, dimensions), radius_px)
        scores = _correlate(search_area, self._template)
        offsets = np.dstack(np.meshgrid(*[np.arange(-radius_px, radius_px + 1)] * 2))
        cost_per_px = config.distance_cost_per_px * config.search_radius_px / radius_px
        costs = cost_per_px * compute_norms(offsets)
        best = np.unravel_index((scores - costs).argmax(), scores.shape)
        center = seed_center + offsets[best] * dimensions / TEMPLATE_SIDE_PX
        score = float(scores[best]) - config.zoom_cost * (zoom != 1)
        return _Match(score, make_boxes(center, dimensions))


def _track_images(
    images: _Images, box: Array, end_pts: int, timeout_pts: int, config: BoxTrackerConfig
) -> Generator[TrackedBox, None, None]:
    """Yield the position of `box`, which lies in the first of `images`, in each later one."""
    first = next(images, None)
    if first is None:
        return
    last_locked_pts, image = first
    tracker, last_locked_box = BoxTracker(image, box, config), box
    for pts, image in images:
        tracker.advance(image)
        if tracker.is_locked:
            last_locked_pts, last_locked_box = pts, tracker.box
        size = get_image_size(image)
        is_outside = compute_fraction_inside(tracker.box, size) < config.min_visible_fraction
        if is_outside and compute_fraction_inside(last_locked_box, size) < 1:  # it was leaving
            yield TrackedBox(pts, tracker.box, True)
            return
        if is_outside or abs(pts - last_locked_pts) > timeout_pts:
            yield TrackedBox(pts, last_locked_box, False)
            yield TrackedBox(end_pts, last_locked_box, False)
            return
        yield TrackedBox(pts, tracker.box, tracker.is_confident)


def _iter_images_forward(
    media: MediaSource, size: Size, first_pts: int, last_pts: int, config: BoxTrackerConfig
) -> _Images:
    """Yield sampled images from `first_pts` to `last_pts`, always with the first and last frame."""
    interval_pts = round(config.sample_interval_seconds / media.time_base)
    due_pts, skipped_frame = first_pts, None
    with closing(media.iter_frames(first_pts)) as frames:
        for frame in frames:
            if frame.pts > last_pts:
                break
            skipped_frame = frame if first_pts <= frame.pts < due_pts else None
            if frame.pts >= due_pts:
                due_pts = frame.pts + interval_pts
                yield frame.pts, frame.to_bgr(size)
    if skipped_frame:
        yield skipped_frame.pts, skipped_frame.to_bgr(size)


def _iter_images_backward(
    media: MediaSource, size: Size, first_pts: int, last_pts: int, config: BoxTrackerConfig
) -> _Images:
    chunk_pts = round(config.backward_chunk_seconds / media.time_base)
    while last_pts >= first_pts:
        start_pts = max(last_pts - chunk_pts, first_pts)
        yield from reversed(list(_iter_images_forward(media, size, start_pts, last_pts, config)))
        last_pts = start_pts - 1


def _correlate(search_area: Array, template: Array) -> Array:
    """Return the center-weighted normalized cross-correlation; 0 where `search_area` is flat."""
    scores = cv2.matchTemplate(search_area, template, cv2.TM_CCOEFF_NORMED, mask=_TEMPLATE_WEIGHTS)
    return np.where(np.abs(scores) <= 1 + 1e-3, scores, 0)


def _sample_patch(image: Array, box: Array, margin_px: int = 0) -> Array:
    """Return `box` resampled to the template's size plus `margin_px`, with 2x supersampling."""
    side_px = TEMPLATE_SIDE_PX + 2 * margin_px
    scale = compute_box_dimensions(box) / TEMPLATE_SIDE_PX / 2
    origin = box[:2] - 2 * margin_px * scale + scale / 2 - 0.5
    matrix = np.column_stack([np.diag(scale), origin])
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    patch = cv2.warpAffine(image, matrix, (2 * side_px,) * 2, None, flags, cv2.BORDER_REPLICATE)
    return as_float32(cv2.resize(patch, (side_px, side_px), interpolation=cv2.INTER_AREA))


def _estimate_median_flow(
    previous: Array, current: Array, box: Array, config: BoxTrackerConfig
) -> _Motion | None:
    """Return the median motion of a grid over the visible part of `box`, or None if it fails."""
    visible = np.clip(box, 0, np.tile(get_image_size(previous), 2))
    grid_dimensions = compute_box_dimensions(visible) * config.grid_fraction
    x1, y1, x2, y2 = make_boxes(compute_centers(visible), grid_dimensions)
    count = config.grid_points_per_side
    grid = np.meshgrid(np.linspace(x1, x2, count), np.linspace(y1, y2, count))
    points = as_float32(np.dstack(grid).reshape(-1, 1, 2))
    options = {"winSize": (config.flow_window_px,) * 2, "maxLevel": config.max_pyramid_level}
    forward, forward_ok, _ = cv2.calcOpticalFlowPyrLK(previous, current, points, None, **options)
    backward, backward_ok, _ = cv2.calcOpticalFlowPyrLK(current, previous, forward, None, **options)
    errors = compute_norms(backward - points)
    valid = ((forward_ok & backward_ok) == 1) & (errors < config.max_forward_backward_error_px)
    if valid.sum() < config.min_flow_points:
        return None
    sources, targets = points[valid], forward[valid]
    pairs = np.triu_indices(len(sources), 1)
    source_distances = compute_norms(sources - sources[:, None])[pairs]
    target_distances = compute_norms(targets - targets[:, None])[pairs]
    ratios = target_distances / np.maximum(source_distances, 1e-3)
    zoom = float(np.clip(np.median(ratios), *config.zoom_range))
    center = compute_centers(box)
    return _Motion(np.median(targets - center - zoom * (sources - center), axis=0), zoom)
