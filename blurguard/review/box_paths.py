"""Paths of user-drawn boxes: tracking, moving, pinning and trimming.

Times are source pts, and boxes are (x1, y1, x2, y2) in source pixels.
"""

from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

import numpy as np

from blurguard.errors import UsageError
from blurguard.media.frame import MediaSource
from blurguard.plan.schema import Person, PlanContent
from blurguard.plan.tracks import (
    Keyframe,
    build_track,
    interpolate_keyframe,
    make_static_track,
    partition_track,
)
from blurguard.progress import FractionCallback
from blurguard.tracking.box_tracker import TrackedBox, track_box
from blurguard.utils.geometry import Box, compute_fraction_inside, compute_iou

PtsRange = tuple[int, int]  # inclusive


@dataclass(frozen=True)
class BoxPathConfig:
    # Pads each unsure range, as a box drifts a little before the tracker loses confidence.
    unsure_padding_seconds: float = 0.15
    # Where a new path joins the old one with less overlap than this, the join is unsure.
    min_join_iou: float = 0.5
    # A box with less of its area inside the frame counts as having left the frame.
    min_in_frame_fraction: float = 0.5


DEFAULT_BOX_PATH_CONFIG = BoxPathConfig()


class BoxPath(NamedTuple):
    """The arguments of `Plan.reshape`, named after the fields of `Person` that they set."""

    tracks: list[list[Keyframe]]
    placed: list[int]  # anchors: the pts at which the user positioned the box; empty if pinned
    unsure: list[PtsRange]  # where the tracker may have drifted


def track_new_box(
    media: MediaSource,
    plan: PlanContent,
    pts: int,
    box: Box,
    is_clear_area: bool,
    on_progress: FractionCallback,
    config: BoxPathConfig = DEFAULT_BOX_PATH_CONFIG,
) -> BoxPath:
    """Return the path of `box`, tracked in both directions from `pts` to the ends of its shot."""
    samples = track_box(media, pts, box, plan.shots.get_bounds(pts), on_progress)
    return _build_path(plan, samples, [pts], is_clear_area, config)


def move_box(
    media: MediaSource,
    plan: PlanContent,
    region: Person,
    pts: int,
    box: Box,
    on_progress: FractionCallback,
    config: BoxPathConfig = DEFAULT_BOX_PATH_CONFIG,
) -> BoxPath:
    """Return the path of `region` after the user has moved it to `box` at `pts`.

    A pinned region moves as a whole. Any other is tracked again from `pts`, as far as its
    neighboring anchors.
    """
    if not region.placed:
        edges = [round(edge) for edge in box]
        tracks = [make_static_track(edges, track[0][0], track[-1][0]) for track in region.tracks]
        return BoxPath(tracks, [], [])
    old_track = _find_track(region, pts)
    old_start, old_end = old_track[0][0], old_track[-1][0]
    other_anchors = [anchor for anchor in region.placed if anchor != pts]
    start, end = _compute_tracking_range(plan, old_track, pts, other_anchors, config)

    def sample_old_track(sample_pts: int) -> TrackedBox:
        is_unsure = any(first <= sample_pts <= last for first, last in region.unsure or ())
        old_box = np.array(interpolate_keyframe(old_track, sample_pts)[1:], float)
        return TrackedBox(sample_pts, old_box, not is_unsure)

    def should_replace_old(sample: TrackedBox) -> bool:
        if not old_start <= sample.pts <= old_end:
            return True
        distance = abs(sample.pts - pts)
        is_nearest_anchor = all(distance <= abs(sample.pts - anchor) for anchor in other_anchors)
        if is_nearest_anchor and (sample.is_confident or sample.pts > pts):
            return True
        return sample.is_confident and not sample_old_track(sample.pts).is_confident

    samples, is_new = [], []
    for sample in track_box(media, pts, box, (start, end), on_progress):
        is_new.append(should_replace_old(sample))
        samples.append(sample if is_new[-1] else sample_old_track(sample.pts))
    for index in range(1, len(samples)):
        is_join = is_new[index] != is_new[index - 1]
        if (
            is_join
            and compute_iou(samples[index].box, samples[index - 1].box) < config.min_join_iou
        ):
            samples[index] = samples[index]._replace(is_confident=False)

    # Outside the tracked range, keep the old keyframes, anchors and ends of unsure ranges.
    unsure_bounds = (bound for unsure_range in region.unsure or () for bound in unsure_range)
    samples += (
        sample_old_track(old_pts)
        for old_pts in {*(keyframe[0] for keyframe in old_track), *other_anchors, *unsure_bounds}
        if old_start <= old_pts <= old_end and not start <= old_pts <= end
    )
    samples.sort(key=lambda sample: sample.pts)
    path = _build_path(plan, samples, sorted([*other_anchors, pts]), region.kind == "clear", config)
    path.tracks.extend(track for track in region.tracks if track is not old_track)
    return path


def pin_box(region: Person, pts: int) -> BoxPath:
    """Return a path that holds `region`, for its whole duration, at its position at `pts`."""
    box = interpolate_keyframe(_find_track(region, pts), pts)[1:]
    return BoxPath([make_static_track(box, *_get_pts_range(region))], [], [])


def unpin_box(
    media: MediaSource,
    plan: PlanContent,
    region: Person,
    pts: int,
    on_progress: FractionCallback,
    config: BoxPathConfig = DEFAULT_BOX_PATH_CONFIG,
) -> BoxPath:
    """Return the path of the pinned `region`, tracked from its position at `pts`."""
    _, x1, y1, x2, y2 = interpolate_keyframe(_find_track(region, pts), pts)
    anchored_region = region.model_copy(update={"placed": [pts]})
    return move_box(media, plan, anchored_region, pts, (x1, y1, x2, y2), on_progress, config)


def accept_path(region: Person) -> BoxPath:
    """Return the path of `region` without its unsure ranges, which the user has confirmed."""
    return BoxPath(region.tracks, region.placed or [], [])


def trim_path(
    plan: PlanContent,
    region: Person,
    start_pts: int | None,
    end_pts: int | None,
    config: BoxPathConfig = DEFAULT_BOX_PATH_CONFIG,
) -> BoxPath:
    """Return the path of `region` from `start_pts` to `end_pts`; None leaves that end unchanged.

    An extension holds the box still, and is marked unsure unless the region is pinned.
    """
    old_start, old_end = _get_pts_range(region)
    start = old_start if start_pts is None else start_pts
    end = old_end if end_pts is None else end_pts
    if start > end:
        raise UsageError("a box cannot end before it starts")
    tracks, unsure_ranges = sorted(region.tracks), list(region.unsure or ())
    if start < old_start:
        box = _find_first_box_in_frame(plan, tracks[0], config)
        tracks[0] = [*make_static_track(box, start, old_start - 1), *tracks[0]]
        unsure_ranges += [(start, old_start - 1)] if region.placed else []
    if end > old_end:
        box = _find_first_box_in_frame(plan, tracks[-1][::-1], config)
        tracks[-1] = [*tracks[-1], *make_static_track(box, old_end + 1, end)]
        unsure_ranges += [(old_end + 1, end)] if region.placed else []
    anchors = [anchor for anchor in region.placed or () if start <= anchor <= end]
    return BoxPath(
        [segment for track in tracks for segment in partition_track(track, [(start, end)])[0]],
        anchors or ([start] if region.placed else []),
        sorted(
            (max(first, start), min(last, end))
            for first, last in unsure_ranges
            if first <= end and last >= start
        ),
    )


def _compute_tracking_range(
    plan: PlanContent, track: list[Keyframe], pts: int, anchors: list[int], config: BoxPathConfig
) -> PtsRange:
    """Return the range around `pts` to track again, within its shot and between `anchors`."""
    shot_start, shot_end = plan.shots.get_bounds(pts)
    # An end at which the box left the frame is the tracker's estimate, so the path may extend
    # past it. Any other end may have been trimmed by the user.
    start = track[0][0] if _is_in_frame(plan, track[0], config) else shot_start
    end = track[-1][0] if _is_in_frame(plan, track[-1], config) else shot_end
    return (
        max([start, shot_start, *(anchor + 1 for anchor in anchors if anchor < pts)]),
        min([end, shot_end, *(anchor - 1 for anchor in anchors if anchor > pts)]),
    )


def _is_in_frame(plan: PlanContent, keyframe: Keyframe, config: BoxPathConfig) -> bool:
    fraction = compute_fraction_inside(np.array(keyframe[1:]), plan.source.size)
    return bool(fraction >= config.min_in_frame_fraction)


def _find_first_box_in_frame(
    plan: PlanContent, keyframes: list[Keyframe], config: BoxPathConfig
) -> tuple[int, ...]:
    """Return the first box that the user can see and drag, or else the first box."""
    in_frame = (keyframe for keyframe in keyframes if _is_in_frame(plan, keyframe, config))
    return next(in_frame, keyframes[0])[1:]


def _build_path(
    plan: PlanContent,
    samples: list[TrackedBox],
    anchors: list[int],
    is_clear_area: bool,
    config: BoxPathConfig,
) -> BoxPath:
    """Fail safe where tracking is not confident: a mask continues, and a clear area stops."""
    runs = [list(run) for _, run in groupby(samples, key=lambda sample: sample.is_confident)]
    if is_clear_area:
        tracks = [
            _to_track(run)
            for run in runs
            if run[0].is_confident and any(sample.pts in anchors for sample in run)
        ]
        return BoxPath(tracks, anchors, [])
    padding = plan.source.to_pts_duration(config.unsure_padding_seconds)
    unsure_ranges: list[PtsRange] = []
    for run in (run for run in runs if not run[0].is_confident):
        start = max(run[0].pts - padding, samples[0].pts)
        end = min(run[-1].pts + padding, samples[-1].pts)
        if unsure_ranges and start <= unsure_ranges[-1][1]:
            start = unsure_ranges.pop()[0]
        unsure_ranges.append((start, end))
    return BoxPath([_to_track(samples)], anchors, unsure_ranges)


def _to_track(samples: list[TrackedBox]) -> list[Keyframe]:
    timestamps = np.array([sample.pts for sample in samples])
    return build_track(timestamps, np.array([sample.box for sample in samples]))


def _get_pts_range(region: Person) -> PtsRange:
    tracks = region.tracks
    return min(track[0][0] for track in tracks), max(track[-1][0] for track in tracks)


def _find_track(region: Person, pts: int) -> list[Keyframe]:
    for track in region.tracks:
        if track[0][0] <= pts <= track[-1][0]:
            return track
    raise UsageError("the box is not in this frame: go to one that it is in")
