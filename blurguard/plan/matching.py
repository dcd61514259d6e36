"""Matching tracks from corrections or from a previous analysis to a plan's people, by IoU."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count, groupby
from statistics import fmean
from typing import NamedTuple, TypeVar

import numpy as np

from blurguard.plan.corrections import CorrectionStore
from blurguard.plan.schema import NO_PERSON_ID, Person, PlanContent
from blurguard.plan.timeline import Timeline
from blurguard.plan.tracks import (
    Keyframe,
    PtsRange,
    interpolate_box_and_velocity,
    interpolate_keyframe,
)
from blurguard.utils.geometry import compute_iou

PlanT = TypeVar("PlanT", bound=PlanContent)


@dataclass(frozen=True)
class MatchingConfig:
    """When two tracks show the same face. Hiding a face takes less evidence than uncovering it."""

    sample_interval_seconds: float = 0.1  # between IoU samples
    min_co_occurrence_seconds: float = 0.3  # or half of the shorter track, if that is less
    min_hide_iou: float = 0.35  # possibly the same face
    # A person has a hidden face, rather than crossing it, if the boxes match for this long,
    min_hide_seconds: float = 1.0
    min_hide_fraction: float = 0.5  # or for this fraction of the time in which both appear.
    min_keep_iou: float = 0.55  # certainly the same face, in every sample of a run
    min_keep_mean_iou: float = 0.65  # over that run
    min_keep_seconds: float = 0.5  # of that run, unless it spans the whole co-occurrence
    min_duplicate_iou: float = 0.8  # the plan's box makes the corrected box redundant
    min_same_id_iou: float = 0.5  # a person inherits an id from the previous analysis


DEFAULT_MATCHING_CONFIG = MatchingConfig()


class OverlapSample(NamedTuple):
    pts: int
    iou: float  # with the corrected box; 0 if another track has a higher IoU


@dataclass
class TrackOverlap:
    """The IoU between one of the plan's tracks and a corrected track, while both exist."""

    person: Person
    track: list[Keyframe]
    samples: list[OverlapSample] = field(default_factory=list)

    @property
    def pts_range(self) -> PtsRange:
        return self.samples[0].pts, self.samples[-1].pts

    def iter_runs(self, min_iou: float) -> Iterator[tuple[PtsRange, float]]:
        """Yield the pts range and the mean IoU of each run of samples above `min_iou`."""
        for is_above, group in groupby(self.samples, key=lambda sample: sample.iou > min_iou):
            if is_above:
                run = list(group)
                yield (run[0].pts, run[-1].pts), fmean(sample.iou for sample in run)


def compute_range_length(pts_range: PtsRange) -> int:
    """Return the length of the inclusive `pts_range`, in pts units."""
    return pts_range[1] - pts_range[0] + 1


def find_track_overlaps(
    track: list[Keyframe], plan: PlanContent, config: MatchingConfig
) -> list[TrackOverlap]:
    """Return the overlap of `track` with each face track of `plan` that co-occurs with it."""
    first_pts, last_pts = track[0][0], track[-1][0]
    endpoints: defaultdict[int, list[int]] = defaultdict(list)  # of co-occurrences, by person id
    for person in plan.people:
        for plan_track in person.tracks if person.kind == "face" else ():
            start_pts, end_pts = plan_track[0][0], plan_track[-1][0]
            if start_pts <= last_pts and end_pts >= first_pts:
                endpoints[person.id] += max(start_pts, first_pts), min(end_pts, last_pts)
    timeline = Timeline(person for person in plan.people if person.id in endpoints)
    interval = plan.source.to_pts_duration(config.sample_interval_seconds)
    overlaps: dict[int, TrackOverlap] = {}  # by the identity of the plan's track
    for pts in sorted(set(range(first_pts, last_pts, interval)).union(*endpoints.values())):
        if samples := timeline.query(pts):
            box, _ = interpolate_box_and_velocity(track, pts)
            ious = compute_iou(np.array(box), np.array([sample.box for sample in samples]))
            best_ious = ious * (ious == ious.max())
            for sample, iou in zip(samples, best_ious.tolist(), strict=True):
                new_overlap = TrackOverlap(sample.person, sample.track)
                overlap = overlaps.setdefault(id(sample.track), new_overlap)
                overlap.samples.append(OverlapSample(pts, iou))
    min_length = plan.source.to_pts_duration(config.min_co_occurrence_seconds)
    return [overlap for overlap in overlaps.values() if _is_sustained(overlap, track, min_length)]


def _is_sustained(overlap: TrackOverlap, track: list[Keyframe], min_length: int) -> bool:
    """Reject an identity switch, at which one person's last box is the next person's first."""
    shorter_length = min(
        compute_range_length((keyframes[0][0], keyframes[-1][0]))
        for keyframes in (track, overlap.track)
    )
    return compute_range_length(overlap.pts_range) >= min(min_length, shorter_length / 2)


def assign_stable_ids(
    plan: PlanT,
    previous_plan: PlanContent | None,
    store: CorrectionStore,
    config: MatchingConfig = DEFAULT_MATCHING_CONFIG,
) -> PlanT:
    """Return a copy of `plan` whose people have the ids by which the user already knows them.

    Ids from `previous_plan` take precedence over those in the corrections of `store`.
    """
    provenance = plan.stamp
    assert provenance
    candidates = _match_people(plan, previous_plan, config) if previous_plan else []
    candidates += [
        (provenance.corrections.get(correction.id, NO_PERSON_ID), correction.person.id)
        for correction in reversed(store.corrections)
        if correction.person
    ]
    id_map = {NO_PERSON_ID: NO_PERSON_ID}
    assigned_ids = set()
    for person_id, known_id in candidates:
        if person_id not in id_map and known_id not in assigned_ids:
            id_map[person_id] = known_id
            assigned_ids.add(known_id)
    # A new person never reuses the id of one who is absent from this analysis.
    previous_ids = {person.id for person in previous_plan.people} if previous_plan else set()
    reserved_ids = assigned_ids | previous_ids
    free_ids = (person_id for person_id in count(1) if person_id not in reserved_ids)
    for person in plan.people:
        if person.id not in id_map:
            id_map[person.id] = next(free_ids)

    people = [person.model_copy(update={"id": id_map[person.id]}) for person in plan.people]
    checksums = {id_map[person_id]: checksum for person_id, checksum in provenance.seals.items()}
    corrections = {
        correction_id: id_map.get(person_id, NO_PERSON_ID)
        for correction_id, person_id in provenance.corrections.items()
    }
    provenance = provenance.model_copy(update={"seals": checksums, "corrections": corrections})
    return plan.model_copy(update={"people": people, "stamp": provenance})


def _match_people(
    plan: PlanContent, previous_plan: PlanContent, config: MatchingConfig
) -> list[tuple[int, int]]:
    """Return (id, previous id) pairs, highest IoU first.

    Each previous person is compared at the midpoint of their longest track.
    """
    probes = []
    for person in previous_plan.people:
        track = max(person.tracks, key=lambda track: track[-1][0] - track[0][0])
        probes.append((interpolate_keyframe(track, (track[0][0] + track[-1][0]) // 2), person))
    timeline = Timeline(plan.people)
    matches = []
    for (pts, *box), previous in sorted(probes, key=lambda probe: probe[0]):
        samples = [sample for sample in timeline.query(pts) if sample.person.kind == previous.kind]
        ious = compute_iou(np.array(box), np.reshape([sample.box for sample in samples], (-1, 4)))
        matches += [
            (iou, sample.person.id, previous.id)
            for sample, iou in zip(samples, ious.tolist(), strict=True)
            if iou > config.min_same_id_iou
        ]
    return [(person_id, previous_id) for _, person_id, previous_id in sorted(matches, reverse=True)]
