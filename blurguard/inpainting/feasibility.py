"""The feasibility pass: low-resolution trial fills decide who is removed and who is blurred.

Its masks and homographies are cached, so that rendering uses what was checked.
"""

import pickle
import zlib
from collections import defaultdict
from collections.abc import Generator, Iterator, Set
from contextlib import closing
from dataclasses import dataclass
from tempfile import TemporaryFile

import cv2
import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from blurguard.inpainting.alignment import IDENTITY
from blurguard.inpainting.attached_objects import add_attached_objects
from blurguard.inpainting.completeness import ShotPresence, is_removal_complete
from blurguard.inpainting.hole_filling import FillSource, fill_hole
from blurguard.inpainting.reference_frames import (
    ReferenceFrame,
    ReferenceFrameBuilder,
    ReferenceFrameOptions,
    compute_work_size,
    sample_frames,
)
from blurguard.inpainting.sliding_window import SlidingWindow
from blurguard.media.frame import MediaSource
from blurguard.plan.plan import Plan
from blurguard.plan.timeline import Timeline
from blurguard.progress import FractionCallback
from blurguard.segmentation.person_masks import PersonSegmentation
from blurguard.utils.geometry import Array, compute_box_sizes, get_image_size

CACHED_FIELDS = "bodies", "faces", "shadows", "excluded_masks", "to_previous"

TRIAL_INTERVAL_SECONDS = 0.5
# A trial's error score is the largest ratio of three measures to these limits, so 1 is acceptable.
MAX_SMOOTH_FILL_LEVELS = 0.012  # the never-seen fraction of the image, times the border's contrast
MAX_UNSEEN_FRACTION = 0.2  # of a person mask, whose background no frame shows
MAX_MISMATCH_LEVELS = 17.0  # plus the border's contrast, since texture hides a poor fit
SEVERE_ERROR_SCORE = 2.5
MAX_SEVERE_FRACTION = 0.15  # of the trials
MAX_CONSECUTIVE_SEVERE_TRIALS = 6
MAX_CROWD_SIZE = 10  # people on screen
DEFAULT_TEXTURE_LEVELS = 20  # where a hole has no border to measure
MAX_NEIGHBOR_OVERLAP_FRACTION = 0.12  # of a person mask, on hidden people who are not removed
MAX_SUBJECT_OVERLAP_FRACTION = 0.05  # of a person mask, for it to be separated from the subjects
MIN_SEPARATED_TRIAL_FRACTION = 0.25
MAX_SUBJECT_OCCLUSION_FRACTION = 0.15  # of a subject, covered by a nearer passer-by
MAX_RESIDUE_FRACTION = 0.25  # of a person mask, attributed to a subject but outside their pose mask
FOREGROUND_SIZE_RATIO = 1.15  # to the subject's face size, from which a passer-by is nearer

ShotPerson = tuple[int, int]  # shot index and person id


class ReferenceFrameCache:
    """Stores to an anonymous temporary file, because a long video's masks would exhaust memory."""

    def __init__(self) -> None:
        self._file = TemporaryFile()  # noqa: SIM115, open for the lifetime of the cache
        self._lengths: list[int] = []

    def add(self, reference: ReferenceFrame) -> None:
        fields = {name: getattr(reference, name) for name in CACHED_FIELDS}
        self._lengths.append(self._file.write(zlib.compress(pickle.dumps(fields), 1)))

    def iter_reference_frames(
        self, media: MediaSource, plan: Plan, with_planes: bool
    ) -> Generator[ReferenceFrame, None, None]:
        """Yield the cached frames, with pixels from `media`; planes only if `with_planes`."""
        size, previous = compute_work_size(plan), None
        self._file.seek(0)
        with closing(media.iter_frames()) as frames:
            sampled_frames = zip(sample_frames(frames, plan), self._lengths, strict=False)
            for index, ((frame, shot), length) in enumerate(sampled_frames):
                fields = pickle.loads(zlib.decompress(self._file.read(length)))
                image, seconds = frame.to_bgr(size), plan.source.to_seconds(frame.pts)
                planes = [
                    np.array(plane, order="C")
                    for plane in frame.get_writable_planes().planes
                    if with_planes
                ]
                reference = ReferenceFrame(index, frame.pts, seconds, shot, image, planes, **fields)
                if previous and previous.shot == shot:
                    reference.previous_frame = (
                        previous.gray,
                        previous.background,
                        seconds - previous.seconds,
                    )
                yield (previous := reference)


@dataclass
class _Trial:
    error_score: float  # above 1, the fill looks worse than a blur
    overlap_fractions: dict[int, float]  # of the person mask, by the id of the overlapped person
    blocks_subject: bool


def list_fill_sources(
    window: SlidingWindow, anchor: ReferenceFrame, to_anchor: Array, seconds: float
) -> list[FillSource]:
    """Return the frames of `window` as sources for the frame at `seconds`.

    `to_anchor` is the homography from that frame to `anchor`.
    """
    return [
        FillSource(reference, matrix @ to_anchor, reference.seconds - seconds, anchor.is_steady)
        for reference, matrix in window.find_aligned_references(anchor)
    ]


def iter_trial_frames(
    window: SlidingWindow, plan: Plan, trial_seconds: float, report_progress: FractionCallback
) -> Iterator[tuple[ReferenceFrame, bool]]:
    """Yield each reference frame, with `window` centered on it, and whether a trial is due."""
    length, due, shot = plan.source.to_seconds(plan.source.end), 0.0, -1
    with closing(window):
        window.move_to(0)
        reference: ReferenceFrame | None = window.references[0]
        while reference:
            window.move_to(reference.seconds)
            if is_due := reference.seconds >= due or reference.shot != shot:
                due, shot = reference.seconds + trial_seconds, reference.shot
            yield reference, is_due
            report_progress(reference.seconds / (length or 1))
            previous_pts = reference.pts
            reference = next(
                (other for other in window.references if other.pts > previous_pts), None
            )


def find_removable(
    media: MediaSource,
    plan: Plan,
    requested_ids: Set[int],
    body_cover_ids: Set[int],
    cache: ReferenceFrameCache,
    report_progress: FractionCallback,
) -> set[ShotPerson]:
    """Return the (shot, person) pairs of `requested_ids` whose removal passes every check.

    All person masks, including those of `body_cover_ids`, are added to `cache`.
    """
    subject_ids = {person.id for person in plan.people if not person.hidden}
    regions = {person.id for person in plan.people if person.kind != "face"}
    candidate_ids = _filter_crowded(plan, requested_ids)
    if not (pose_ids := candidate_ids | body_cover_ids):
        return set()
    envelope_ids = {person.id for person in plan.people} - subject_ids - pose_ids
    builder = ReferenceFrameBuilder(
        plan,
        ReferenceFrameOptions(
            pose_ids, False, body_cover_ids=body_cover_ids, envelope_ids=envelope_ids
        ),
    )
    window = SlidingWindow(
        add_attached_objects(builder.iter_reference_frames(media), candidate_ids - regions),
        media.size,
    )
    trials: dict[ShotPerson, list[_Trial]] = defaultdict(list)
    presences: dict[ShotPerson, ShotPresence] = defaultdict(ShotPresence)
    bodies = DisjointSet()  # several people of the plan may share a body, removed as a unit
    for reference, is_due in iter_trial_frames(
        window, plan, TRIAL_INTERVAL_SECONDS, report_progress
    ):
        cache.add(reference)
        for person in candidate_ids & (reference.bodies.keys() | reference.faces.keys()):
            shot_person = reference.shot, person
            bodies.add(shot_person)
            if person not in regions:
                presences[shot_person].record_frame(reference, person, plan)
            person_trials = trials[shot_person]
            bad = [
                trial.error_score > SEVERE_ERROR_SCORE
                for trial in person_trials[-MAX_CONSECUTIVE_SEVERE_TRIALS:]
            ]
            is_abandoned = sum(bad) == MAX_CONSECUTIVE_SEVERE_TRIALS
            if is_abandoned and is_due:
                person_trials.append(person_trials[-1])  # so that early successes cannot dominate
            elif person in reference.bodies and (is_due or not person_trials):
                person_trials += _run_trial(
                    reference, window, person, subject_ids, regions - candidate_ids
                )
        for pair in (pair for pair in reference.duplicate_pairs if candidate_ids.issuperset(pair)):
            for person in pair:
                bodies.add((reference.shot, person))
            bodies.merge(*((reference.shot, person) for person in pair))
    groups = {
        frozenset(group): [trial for member in group for trial in trials[member]]
        for group in bodies.subsets()
    }
    removable = {
        member
        for group, person_trials in groups.items()
        if _has_acceptable_fill(person_trials, subject_ids)
        and is_removal_complete([presences[member] for member in group if member in presences])
        for member in group
    }
    # Removing one person would erase parts of any neighbor who is not removed.
    while rejected := {
        member
        for group, person_trials in groups.items()
        if group <= removable
        and _has_unremoved_neighbor(person_trials, min(group)[0], removable, subject_ids | regions)
        for member in group
    }:
        removable -= rejected
    return removable


def _filter_crowded(plan: Plan, requested_ids: Set[int]) -> set[int]:
    """A dense crowd exposes no background, and its trials would take many times as long."""
    timeline, source = Timeline(plan.people), plan.source
    crowd_sizes: dict[int, list[int]] = defaultdict(list)
    for time in range(source.start, source.end + 1, source.to_pts_duration(TRIAL_INTERVAL_SECONDS)):
        present = {sample.person.id for sample in timeline.query(time)}
        for person in present:
            crowd_sizes[person].append(len(present))
    return {
        person
        for person in requested_ids
        if np.median(crowd_sizes[person] or [0]) <= MAX_CROWD_SIZE
    }


def _has_acceptable_fill(trials: list[_Trial], subject_ids: set[int]) -> bool:
    if not trials or any(trial.blocks_subject for trial in trials):
        return False
    on_subjects = [
        sum(trial.overlap_fractions.get(person, 0) for person in subject_ids) for trial in trials
    ]
    # A person mask that is never separated from a subject's may cover only the head.
    error_scores = [trial.error_score for trial in trials]
    clean = (
        np.median(error_scores) < 1
        and np.greater(error_scores, SEVERE_ERROR_SCORE).mean() < MAX_SEVERE_FRACTION
    )
    return bool(
        clean
        and np.less(on_subjects, MAX_SUBJECT_OVERLAP_FRACTION).mean()
        >= MIN_SEPARATED_TRIAL_FRACTION
    )


def _has_unremoved_neighbor(
    trials: list[_Trial], shot: int, removable: set[ShotPerson], ignored_ids: set[int]
) -> bool:
    fractions = [
        sum(
            fraction
            for other, fraction in trial.overlap_fractions.items()
            if other not in ignored_ids and (shot, other) not in removable
        )
        for trial in trials
    ]
    return max(fractions) > MAX_NEIGHBOR_OVERLAP_FRACTION


def _run_trial(
    reference: ReferenceFrame,
    window: SlidingWindow,
    person: int,
    subject_ids: set[int],
    region_ids: Set[int],
) -> list[_Trial]:
    body, size = reference.bodies[person], get_image_size(reference.gray)
    hole = body.to_frame_mask(size)
    if not (area := cv2.countNonZero(hole)):
        return []
    masks = {
        other: other_body.to_frame_mask(size)
        for other, other_body in reference.bodies.items()
        if other != person
    }
    shared = {other: cv2.countNonZero(mask & hole) for other, mask in masks.items()}
    blocks = False
    for other in subject_ids & masks.keys():
        nearer = compute_box_sizes(body.face_box) > FOREGROUND_SIZE_RATIO * compute_box_sizes(
            reference.bodies[other].face_box
        )
        blocks |= bool(
            nearer
            and shared[other] > MAX_SUBJECT_OCCLUSION_FRACTION * cv2.countNonZero(masks[other])
        )
        # What persists next to a subject is preserved as theirs, which would keep this body.
        blocks |= bool(shared[other]) and _has_residue(window, reference, person, other)
        hole &= ~masks[other]
    shared |= {other: cv2.countNonZero(masks[other] & hole) for other in masks.keys() - subject_ids}
    for other in region_ids & masks.keys():
        hole &= ~masks[other]
    if shadow := reference.shadows.get(person):
        hole |= shadow.to_frame_mask(size)
    error_score = 0.0
    if cv2.countNonZero(hole):
        sources = list_fill_sources(window, reference, IDENTITY, reference.seconds)
        filled = fill_hole(
            reference.gray,
            hole,
            reference.background,
            [plane.copy() for plane in reference.planes],
            sources,
        )
        smooth_fill_levels = (
            filled.unseen_px / hole.size * (filled.texture or DEFAULT_TEXTURE_LEVELS)
        )
        unseen_score = filled.unseen_px / area / MAX_UNSEEN_FRACTION
        error_score = max(
            smooth_fill_levels / MAX_SMOOTH_FILL_LEVELS,
            unseen_score,
            filled.mismatch / (MAX_MISMATCH_LEVELS + filled.texture),
        )
    return [
        _Trial(
            error_score, {other: count / area for other, count in shared.items() if count}, blocks
        )
    ]


def _has_residue(
    window: SlidingWindow, reference: ReferenceFrame, person: int, subject: int
) -> bool:
    size = get_image_size(reference.gray)
    person_mask, other_body = (
        reference.bodies[person].to_frame_mask(size),
        reference.bodies[subject],
    )
    persistent_mask = window.build_persistent_mask(
        reference.shot, subject, reference.seconds, other_body.face_box
    )
    segmentation = PersonSegmentation(reference.image, other_body.face_box)
    preserved = person_mask & (
        persistent_mask | segmentation.build_tight_mask().to_frame_mask(size)
    )
    return bool(
        cv2.countNonZero(preserved & ~segmentation.build_pose_mask().to_frame_mask(size))
        > MAX_RESIDUE_FRACTION * cv2.countNonZero(person_mask)
    )
