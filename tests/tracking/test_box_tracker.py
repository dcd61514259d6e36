"""Tracking of user-drawn boxes, and edits to their paths."""

import cv2
import numpy as np
from helpers import ArraySource, build_array_plan, generate_background

from blurguard.media.source import open_media
from blurguard.plan.tracks import interpolate_keyframe
from blurguard.progress import discard_progress
from blurguard.review import box_paths
from blurguard.tracking.box_tracker import track_box
from blurguard.utils.geometry import compute_iou


def generate_media(boxes):
    """Return a video with a textured target at each of `boxes`, or no target where one is None."""
    background, target = generate_background(0), 255 - generate_background(5)[:50, :80]
    frames = [background.copy() for _ in boxes]
    for frame, box in zip(frames, boxes, strict=True):
        if box:
            x1, y1, x2, y2 = box
            frame[y1:y2, x1:x2] = cv2.resize(target, (x2 - x1, y2 - y1))
    return ArraySource(frames)


def measure_iou(path, pts, expected_box):
    box = interpolate_keyframe(path.tracks[0], pts)[1:]
    return compute_iou(np.array(box), np.array(expected_box))


def test_growing_target_is_tracked_in_both_directions_within_its_shot():
    boxes = [(40 + 3 * n, 150, 88 + 4 * n, 180 + 5 * n // 8) for n in range(80)]
    media = generate_media(boxes)
    plan = build_array_plan(media)
    plan.cuts = [3, 75]
    path = box_paths.track_new_box(media, plan, 70, boxes[70], False, discard_progress)
    assert (path.tracks[0][0][0], path.tracks[0][-1][0], path.unsure) == (3, 74, [])
    assert min(measure_iou(path, pts, boxes[pts]) for pts in range(3, 75)) > 0.7


def test_lost_box_is_flagged_and_can_be_corrected_from_any_frame():
    first_box, second_box = (20, 20, 100, 70), (500, 280, 580, 330)
    media = generate_media([first_box] * 10 + [None] * 2 + [second_box] * 12)
    plan = build_array_plan(media)
    path = box_paths.track_new_box(media, plan, 0, first_box, False, discard_progress)
    ((first_pts, last_pts),) = path.unsure
    assert first_pts <= 10 and last_pts == 23 == path.tracks[0][-1][0]
    clear_path = box_paths.track_new_box(media, plan, 0, first_box, True, discard_progress)
    assert clear_path.tracks[0][-1][0] == 9  # a region that removes masks ends when it is lost

    region = plan.add_person(verdict="hide", kind="region", **path._asdict())
    path = box_paths.move_box(media, plan, region, 20, second_box, discard_progress)
    assert min(measure_iou(path, pts, first_box) for pts in range(10)) > 0.8
    assert min(measure_iou(path, pts, second_box) for pts in range(12, 24)) > 0.8
    assert path.placed == [0, 20] and path.unsure[-1][1] < 20


def test_extended_range_is_flagged_and_a_pinned_box_can_be_tracked_again():
    boxes = [(40 + 4 * n, 150, 120 + 4 * n, 200) for n in range(20)]
    media = generate_media(boxes)
    plan = build_array_plan(media)
    path = box_paths.track_new_box(media, plan, 5, boxes[5], False, discard_progress)
    region = plan.add_person(verdict="hide", kind="region", **path._asdict())
    for last_pts in (10, 19):
        plan.reshape(region.id, *box_paths.trim_path(plan, region, None, last_pts))
        assert region.tracks[0][-1][0] == last_pts
    assert region.unsure == [(11, 19)]
    plan.reshape(region.id, *box_paths.pin_box(region, 5))
    assert len({keyframe[1:] for keyframe in region.tracks[0]}) == 1
    path = box_paths.unpin_box(media, plan, region, 5, discard_progress)
    assert min(measure_iou(path, pts, boxes[pts]) for pts in range(20)) > 0.8


def test_helmet_is_tracked_in_real_footage(shared):
    media = open_media(shared / "footage" / "scooter-street.mp4")
    frame_pts = [frame.pts for frame in media.iter_frames()]
    path = track_box(media, frame_pts[25], (518, 120, 572, 175), (frame_pts[0], frame_pts[-1]))
    for index, (x, y) in ((0, (620, 149)), (42, (311, 149))):
        x1, y1, x2, y2 = path[index].box
        assert x1 < x < x2 and y1 < y < y2
    assert path[0].box[2] - path[0].box[0] < 35  # the helmet is half the size in the first frame
