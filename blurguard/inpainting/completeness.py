"""Checks that a removal covers a whole person for the whole time that they are visible."""

from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple

import cv2

from blurguard.inpainting.reference_frames import (
    BODY_HALF_WIDTH_FACE_SIZES,
    EXIT_SPEED_WINDOW_FRAMES,
    MAX_EXIT_SPEED_FACE_SIZES,
    SIDE_ZONE_FACE_SIZES,
    ReferenceFrame,
    measure_side_offset,
)
from blurguard.plan.plan import Plan
from blurguard.utils.geometry import compute_box_sizes, compute_fraction_inside, get_image_size

MIN_INSIDE_FRACTION = 0.9  # of the face box, for a face to count as fully on screen
MAX_HEAD_ONLY_FRAMES = 1  # with a face but no person mask, where the body would stay visible
MAX_TRUNCATED_FRAMES = 2
SIDE_BAND_FACE_SIZES = 1.0  # along the left and right sides
MIN_SIDE_FRACTION = 0.35  # of the person mask within that band, to enter or exit there
MIN_OCCLUDED_FRACTION = 0.6  # of the person mask, to enter or exit behind other people


class SideOffsetSample(NamedTuple):
    frame_index: int  # of the reference frame
    side_offset: float  # see `measure_side_offset`
    is_shot_boundary: bool  # the shot's first or last frame


@dataclass
class ShotPresence:
    """Statistics of one person's reference frames in one shot."""

    head_only_frames: int = 0
    truncated_frames: int = 0
    first: tuple[int, bool] | None = None  # a frame index, and `_can_enter_or_exit` there
    last: tuple[int, bool] | None = None
    gap_count: int = 0  # gaps in the masks during which the person may be visible
    samples: list[SideOffsetSample] = field(default_factory=list)

    def record_frame(self, reference: ReferenceFrame, person: int, plan: Plan) -> None:
        if person not in reference.bodies:
            face = reference.faces[person]
            self.head_only_frames += bool(
                compute_fraction_inside(face, get_image_size(reference.gray)) > MIN_INSIDE_FRACTION
            )
            return
        current = reference.index, _can_enter_or_exit(reference, person, plan)
        if self.last and current[0] > self.last[0] + 1:
            self.gap_count += not (self.last[1] and current[1])
        self.first, self.last = self.first or current, current
        self.truncated_frames += person in reference.truncated_ids
        side_offset = measure_side_offset(
            reference.bodies[person].face_box, reference.gray.shape[1]
        )
        self.samples.append(
            SideOffsetSample(reference.index, side_offset, _is_shot_boundary(reference, plan))
        )

    @property
    def is_lost_at_side(self) -> bool:
        """Whether the person mask is lost while part of the body remains at a side of the frame."""
        unbroken = groupby(enumerate(self.samples), lambda entry: entry[1].frame_index - entry[0])
        runs = [[sample for _, sample in run] for _, run in unbroken]
        return any(_is_lost_at_side(run) or _is_lost_at_side(run[::-1]) for run in runs)


def _is_lost_at_side(samples: list[SideOffsetSample]) -> bool:
    """Check the last of `samples`."""
    last, earlier = samples[-1], samples[-EXIT_SPEED_WINDOW_FRAMES - 1 :][0]
    if (
        last.is_shot_boundary
        or not -SIDE_ZONE_FACE_SIZES < last.side_offset < BODY_HALF_WIDTH_FACE_SIZES
    ):
        return False
    return last.side_offset - earlier.side_offset <= MAX_EXIT_SPEED_FACE_SIZES * abs(
        last.frame_index - earlier.frame_index
    )


def _is_shot_boundary(reference: ReferenceFrame, plan: Plan) -> bool:
    return reference.pts in plan.shots.get_bounds(reference.pts)


def is_removal_complete(presences: list[ShotPresence]) -> bool:
    """Return whether `presences`, all of one body, pass. For a drawn region, it is empty."""
    ends = [
        end
        for shot_presence in presences
        for end in (shot_presence.first, shot_presence.last)
        if end
    ]
    if not ends:
        return not presences
    is_continuous = len(presences) > 1 or not (
        presences[0].gap_count or presences[0].head_only_frames > MAX_HEAD_ONLY_FRAMES
    )
    is_untruncated = sum(entry.truncated_frames for entry in presences) <= MAX_TRUNCATED_FRAMES
    is_out_of_view = not any(entry.is_lost_at_side for entry in presences)
    return is_continuous and is_untruncated and is_out_of_view and min(ends)[1] and max(ends)[1]


def _can_enter_or_exit(reference: ReferenceFrame, person: int, plan: Plan) -> bool:
    """Elsewhere the person would appear abruptly, and be copied into holes as background."""
    body, size = reference.bodies[person], get_image_size(reference.gray)
    face_size, body_mask = float(compute_box_sizes(body.face_box)), body.to_frame_mask(size)
    area = cv2.countNonZero(body_mask)
    if _is_shot_boundary(reference, plan) or not area:
        return True
    band, others = round(SIDE_BAND_FACE_SIZES * face_size) + 1, reference.build_others_mask(person)
    at_edge = max(cv2.countNonZero(side) for side in (body_mask[:, :band], body_mask[:, -band:]))
    face_gone = compute_fraction_inside(body.face_box, size) < 1 - MIN_INSIDE_FRACTION
    behind = cv2.countNonZero(body_mask & others) > MIN_OCCLUDED_FRACTION * area
    return bool(at_edge > MIN_SIDE_FRACTION * area or face_gone or behind)
