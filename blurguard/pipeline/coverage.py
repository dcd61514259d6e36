"""What a render hides, and whether one render shows something that another hides."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from blurguard.plan.plan import Plan
from blurguard.plan.schema import Person
from blurguard.plan.timeline import Timeline, TrackSample
from blurguard.plan.tracks import Keyframe, interpolate_box_and_velocity
from blurguard.settings import Settings
from blurguard.utils.directories import compute_key
from blurguard.utils.geometry import (
    Array,
    compute_areas,
    compute_box_dimensions,
    compute_centers,
    compute_intersection_area,
    compute_iou,
    make_boxes,
)

SAMPLE_INTERVAL_SECONDS = 0.1
MIN_FACE_OVERLAP_FRACTION = 0.7  # of a face box; the rest lies within the head mask's margin
MAX_HEAD_MASK_FACE_SIZES = 3
MAX_BODY_MASK_FACE_SIZES = 20
REGION_TOLERANCE_PX = 1  # splitting a track rounds its boxes


@dataclass(frozen=True)
class Coverage:
    """The parts of a source that rendering `plan` with `settings` hides, in whatever style."""

    plan: Plan
    settings: Settings

    @cached_property
    def person_keys(self) -> list[str]:
        return [compute_key(person.model_dump()) for person in self.plan.people]

    @property
    def key(self) -> str:
        """Coverages of one source with equal keys hide the same."""
        return compute_key(self.person_keys, self.settings.cover, self.settings.only_subjects)

    @property
    def is_empty(self) -> bool:
        has_masks = any(person.hidden for person in self.plan.people)
        return not (has_masks or self.settings.only_subjects)

    def hides_body(self, person: Person) -> bool:
        """Return whether the whole body of `person` is hidden.

        The inpaint style does not count, because it can fall back to a head mask.
        """
        has_body_cover = (person.cover or self.settings.cover) == "body"
        is_hidden_face = person.hidden and person.kind == "face"
        return is_hidden_face and (has_body_cover or self.settings.only_subjects)

    def includes(self, required: "Coverage") -> bool:
        """Return whether this coverage hides everything that `required` hides."""
        if required.settings.only_subjects and not self.settings.only_subjects:
            return False
        shared_clear_areas = [
            person.tracks for person in required.plan.people if person.kind == "clear"
        ]
        people = [
            person
            for person in self.plan.people
            if person.kind != "clear" or person.tracks not in shared_clear_areas
        ]
        has_other_clear_areas = any(person.kind == "clear" for person in people)
        masked_tracks = {
            (person.kind, self.hides_body(person), *track)
            for person in people
            if person.hidden and not has_other_clear_areas
            for track in person.tracks
        }
        timeline = Timeline(people)
        return all(
            (person.kind, required.hides_body(person), *track) in masked_tracks
            or self._hides_track(timeline, track, person, required.hides_body(person))
            for person in required.plan.people
            if person.hidden
            for track in person.tracks
        )

    def _hides_track(
        self, timeline: Timeline, track: list[Keyframe], person: Person, needs_body: bool
    ) -> bool:
        """Return whether the masks in `timeline` hide `track` of `person` from start to end."""
        first_pts, last_pts = track[0][0], track[-1][0]
        interval = self.plan.source.to_pts_duration(SAMPLE_INTERVAL_SECONDS)
        sample_pts = {*range(first_pts, last_pts, interval), *(keyframe[0] for keyframe in track)}
        for other in self.plan.people:  # a gap or a clear area may be shorter than `interval`
            for other_track in other.tracks:
                boundaries = other_track[0][0], other_track[-1][0] + 1
                sample_pts.update(pts for pts in boundaries if first_pts < pts < last_pts)
        for pts in sorted(sample_pts):
            box = np.array(interpolate_box_and_velocity(track, pts)[0])
            if not self._hides_box(timeline.query(pts), box, person.kind == "face", needs_body):
                return False
        return True

    def _hides_box(
        self, samples: list[TrackSample], box: Array, is_face: bool, needs_body: bool
    ) -> bool:
        """Return whether the `samples` of one frame hide the face or region at the (4,) `box`."""
        face_scale = MAX_BODY_MASK_FACE_SIZES if needs_body else MAX_HEAD_MASK_FACE_SIZES
        mask_dimensions = compute_box_dimensions(box) * (face_scale if is_face else 1)
        mask_box = make_boxes(compute_centers(box), mask_dimensions)
        clear_boxes = [sample.box for sample in samples if sample.person.kind == "clear"]
        if compute_intersection_area(mask_box, np.reshape(clear_boxes, (-1, 4))).any():
            return False
        if not needs_body and any(_is_inside_region(box, sample) for sample in samples):
            return True
        faces = [sample for sample in samples if sample.person.kind == "face"]
        if not (is_face and faces):
            return False
        # A kept face is restored over any mask, so the closest face decides, a kept one on a tie.
        closest = max(
            faces, key=lambda face: (compute_iou(box, np.array(face.box)), not face.person.hidden)
        )
        overlap_fraction = compute_intersection_area(box, np.array(closest.box)) / compute_areas(
            box
        )
        is_hidden = self.hides_body(closest.person) if needs_body else closest.person.hidden
        return is_hidden and bool(overlap_fraction >= MIN_FACE_OVERLAP_FRACTION)


def _is_inside_region(box: Array, sample: TrackSample) -> bool:
    if sample.person.kind != "region" or not sample.person.hidden:
        return False
    margins_px = (box - sample.box) * (1, 1, -1, -1)
    return bool(margins_px.min() >= -REGION_TOLERANCE_PX)
