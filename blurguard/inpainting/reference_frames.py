"""Reference frames: several per second, each with all person masks and the camera motion."""

from collections import deque
from collections.abc import Generator, Iterator, Set
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import takewhile

import cv2
import numpy as np

from blurguard.inpainting.alignment import (
    IDENTITY,
    detect_corners,
    estimate_homography,
    estimate_residual_flow,
    warp,
)
from blurguard.media.frame import Frame, MediaSource
from blurguard.plan.plan import Plan
from blurguard.plan.timeline import Timeline
from blurguard.segmentation.person_masks import (
    DEFAULT_PERSON_MASK_CONFIG,
    PersonMask,
    PersonSegmentation,
    build_box_mask,
)
from blurguard.utils.geometry import (
    Array,
    Size,
    as_float32,
    compute_box_dimensions,
    compute_box_scale,
    compute_box_sizes,
    compute_centers,
    compute_fraction_inside,
    compute_iou,
    fit_size,
    get_image_size,
    make_boxes,
)

SIDE_ZONE_FACE_SIZES = DEFAULT_PERSON_MASK_CONFIG.side_zone_face_sizes
BODY_HALF_WIDTH_FACE_SIZES = 1.7
# Speeds are per reference frame.
MIN_EXIT_SPEED_FACE_SIZES = 0.18  # a slower person may be stopping
MAX_EXIT_SPEED_FACE_SIZES = 0.3  # a faster person is off screen by the time the track ends
EXIT_SPEED_WINDOW_FRAMES = 8

REFERENCE_INTERVAL_SECONDS = 0.13
MAX_WORK_AREA_PX = 640 * 360
MIN_WORK_SIDE_PX = 32
MAX_FAILED_CHECKS = 2
BACKTRACK_FRAMES = 30  # how far a body is tracked backward from its face's first appearance
EXCLUDED_HEAD_SCALE = 1.6  # times a hidden face's box: never used as background
MIN_POSE_CONFIRMATIONS = 2  # consecutive, after which a face is assumed to have a body
INITIAL_POSE_ATTEMPTS = 6
POSE_RETRY_INTERVAL_FRAMES = 6  # after those attempts have failed
DUPLICATE_FACE_IOU = 0.25  # above this, two people's faces belong to one body
MAX_CONTAINED_FRACTION = 0.85  # of a person mask, inside another
MIN_BODY_AREA_SQUARE_FACE_SIZES = 2.0  # less is a poster, a reflection or a false positive

# Tracking a body without a face.
BODY_INSET_FACE_SIZES = 0.4  # points nearer to the mask's edge may be on the background
UPPER_BODY_FACE_SIZES = 4  # below the face
MIN_POINT_COUNT = 3
MAX_SCATTER_FACE_SIZES = 0.15  # the median deviation of the points' displacements
EXTRA_SCATTER_PX = 0.5  # added to that limit
TORSO_OFFSETS_FACE_SIZES = 1.5 * np.array([-1, 0, 1, 2])  # from the face box; must be on screen


def measure_side_offset(face: Array, width: int) -> float:
    """Return the distance of the box `face` beyond the nearer side, in face sizes; inside, < 0."""
    return float((abs(compute_centers(face)[0] - width / 2) - width / 2) / compute_box_sizes(face))


def extrapolate_exit(history: list[PersonMask], width: int) -> PersonMask | None:
    """Return the mask after `history` for a slow exit from a frame `width` wide, or else None.

    The mask stays where it is, and only its face box moves.
    """
    body, frame_count = history[-1], min(len(history) - 1, EXIT_SPEED_WINDOW_FRAMES)
    side_offset = measure_side_offset(body.face_box, width)
    speed = (side_offset - measure_side_offset(history[-1 - frame_count].face_box, width)) / max(
        frame_count, 1
    )
    if not (
        -SIDE_ZONE_FACE_SIZES < side_offset < BODY_HALF_WIDTH_FACE_SIZES
        and MIN_EXIT_SPEED_FACE_SIZES < speed <= MAX_EXIT_SPEED_FACE_SIZES
    ):
        return None
    shift = (
        speed
        * compute_box_sizes(body.face_box)
        * np.sign(compute_centers(body.face_box)[0] - width / 2)
    )
    return replace(body, face_box=body.face_box + shift * np.array([1, 0, 1, 0]))


def compute_work_size(plan: Plan) -> Size:
    """Return the reduced frame size at which masks and homographies for `plan` are computed."""
    return fit_size(plan.source.size, MAX_WORK_AREA_PX, MIN_WORK_SIDE_PX)


@dataclass(eq=False)
class ReferenceFrame:
    """A sampled frame, with the masks and homography needed to copy background from it."""

    index: int
    pts: int
    seconds: float
    shot: int
    image: Array  # at the work size, as are all masks and homographies
    planes: list[Array]  # the pixels that fill holes
    bodies: dict[int, PersonMask] = field(default_factory=dict)  # by person
    faces: dict[int, Array] = field(default_factory=dict)  # the plan's boxes, by person
    shadows: dict[int, PersonMask] = field(default_factory=dict)  # by person
    excluded_masks: list[PersonMask] = field(default_factory=list)  # also not background
    duplicate_pairs: list[tuple[int, int]] = field(default_factory=list)  # two ids on one body
    truncated_ids: set[int] = field(default_factory=set)  # people whose mask adjoins other motion
    previous_frame: tuple[Array, Array, float] | None = None  # its gray, background and age
    to_previous: Array = field(default_factory=lambda: IDENTITY)
    _poses: dict[int, PersonMask] = field(default_factory=dict)

    @cached_property
    def gray(self) -> Array:
        return cv2.cvtColor(self.image, cv2.COLOR_BGR2GRAY)

    def get_pose_mask(self, person: int) -> PersonMask:
        if person not in self._poses:
            self._poses[person] = PersonSegmentation(
                self.image, self.bodies[person].face_box
            ).build_pose_mask()
        return self._poses[person]

    def build_others_mask(self, person: int) -> Array:
        others = np.zeros_like(self.gray)
        for other_id in self.bodies.keys() - {person}:
            self.bodies[other_id].draw(others)
        return others

    @property
    def is_steady(self) -> bool:
        """Whether frames seconds apart align with it, which shadow detection requires."""
        return bool(self.shadows)

    def build_background_mask(self) -> Array:
        """Return a mask that is 255 on background only."""
        foreground = np.zeros_like(self.gray)
        for body in (*self.bodies.values(), *self.shadows.values(), *self.excluded_masks):
            body.draw(foreground, all_people=True)
        return ~foreground

    @cached_property
    def initial_background(self) -> Array:
        """The background mask as of the first access, before masks are extended."""
        return self.build_background_mask()

    @cached_property
    def background(self) -> Array:
        """The final background mask. Access it only after all bodies are added."""
        return self.build_background_mask()

    @cached_property
    def drift(self) -> Array | None:
        """The background's parallax, beyond the homography, in work pixels per second."""
        if self.previous_frame is None:
            return None
        gray, background_mask, seconds = self.previous_frame
        size = get_image_size(self.gray)
        usable = warp(background_mask, self.to_previous, size, True) & self.background
        flow = estimate_residual_flow(self.gray, warp(gray, self.to_previous, size), usable)
        return None if flow is None else flow * as_float32(size) / -seconds

    @cached_property
    def corners(self) -> Array:
        return detect_corners(self.gray, self.build_background_mask())


@dataclass(frozen=True)
class ReferenceFrameOptions:
    pose_ids: Set[int]  # people who may be removed, and so justify the pose network
    with_planes: bool  # if False, the work image's channels replace the planes
    spacing: float = 1  # times REFERENCE_INTERVAL_SECONDS
    body_cover_ids: Set[int] = frozenset()  # get a mask even if the pose network fails
    envelope_ids: Set[int] = frozenset()  # only avoided, so an envelope mask suffices


class ReferenceFrameBuilder:
    """Segments the people of `plan` and estimates camera motion in each reference frame."""

    def __init__(self, plan: Plan, options: ReferenceFrameOptions) -> None:
        self._plan, self._options = plan, options
        self._size = compute_work_size(plan)
        self._scale = compute_box_scale(plan.source.size, self._size)
        self._timeline = Timeline(person for person in plan.people if person.kind != "clear")
        self._regions = {person.id for person in plan.people if person.kind == "region"}
        self._subject_ids = {person.id for person in plan.people if not person.hidden}
        self._unconditional_ids = self._subject_ids | options.body_cover_ids
        self._pose_counts: dict[int, tuple[int, int]] = {}

    def iter_reference_frames(self, media: MediaSource) -> Generator[ReferenceFrame, None, None]:
        recent: deque[ReferenceFrame] = deque()
        with closing(media.iter_frames()) as frames:
            for frame, shot in sample_frames(frames, self._plan, self._options.spacing):
                if recent and recent[-1].shot != shot:
                    yield from _flush_references(recent, 0)
                recent.append(self._build_reference(frame, shot, recent))
                yield from _flush_references(
                    recent, round(BACKTRACK_FRAMES / self._options.spacing)
                )
        yield from _flush_references(recent, 0)

    def _build_reference(
        self, frame: Frame, shot: int, recent: deque[ReferenceFrame]
    ) -> ReferenceFrame:
        image = frame.to_bgr(self._size)
        planes = (
            frame.get_writable_planes().planes if self._options.with_planes else cv2.split(image)
        )
        index, seconds = (
            recent[-1].index + 1 if recent else 0,
            self._plan.source.to_seconds(frame.pts),
        )
        reference = ReferenceFrame(
            index,
            frame.pts,
            seconds,
            shot,
            image,
            [np.ascontiguousarray(plane) for plane in planes],
        )
        for sample in self._timeline.query(frame.pts):
            box, person = self._scale * sample.box, sample.person.id
            segmentation = PersonSegmentation(image, box)
            if person in self._regions:
                reference.bodies[person] = build_box_mask(box, self._size)
            elif person in self._options.envelope_ids:
                reference.bodies[person] = segmentation.build_envelope_mask()
            elif person in self._unconditional_ids or self._is_person(
                person, reference, segmentation
            ):
                reference.bodies[person] = self._segment_body(person, segmentation)
            reference.faces[person] = box
            if person not in self._subject_ids:
                head = make_boxes(
                    compute_centers(box), EXCLUDED_HEAD_SCALE * compute_box_dimensions(box)
                )
                reference.excluded_masks.append(build_box_mask(head, self._size))
        if recent:
            self._extend_bodies(reference, recent)
            last = recent[-1]
            reference.previous_frame = (
                last.gray,
                last.build_background_mask(),
                reference.seconds - last.seconds,
            )
            reference.to_previous = estimate_homography(
                reference.gray, reference.corners, last.gray, last.to_previous
            )
        return reference

    def _segment_body(self, person: int, segmentation: PersonSegmentation) -> PersonMask:
        if person in self._subject_ids:
            return segmentation.build_dilated_mask(with_pose=False, is_subject=True)
        if person in self._options.body_cover_ids and segmentation.pose_mask is None:
            return segmentation.build_envelope_mask()
        return segmentation.build_dilated_mask(person in self._options.pose_ids)

    def _is_person(
        self, person: int, reference: ReferenceFrame, segmentation: PersonSegmentation
    ) -> bool:
        """Run the pose network until it confirms a body, and less often if it keeps failing."""
        attempts, confirmations = self._pose_counts.get(person, (0, 0))
        is_due = (
            attempts < INITIAL_POSE_ATTEMPTS
            or confirmations
            or reference.index % POSE_RETRY_INTERVAL_FRAMES == 0
        )
        if confirmations < MIN_POSE_CONFIRMATIONS and is_due:
            confirmations = 0 if segmentation.pose_mask is None else confirmations + 1
            self._pose_counts[person] = attempts + 1, confirmations
        return confirmations >= min(MIN_POSE_CONFIRMATIONS, self._plan.source.frames)

    def _extend_bodies(self, reference: ReferenceFrame, recent: deque[ReferenceFrame]) -> None:
        """Extend masks beyond face tracks, since a body stays visible when its face turns away."""
        arrivals = reference.bodies.keys() - recent[-1].bodies.keys() - self._regions
        for person in recent[-1].bodies.keys() - reference.bodies.keys() - self._regions:
            if person in self._subject_ids or person in self._options.pose_ids:
                self._extend(person, list(recent), reference)
        for person in arrivals - self._options.envelope_ids:
            history = [reference]
            for earlier in reversed(recent):
                if person in earlier.bodies or not self._extend(person, history, earlier):
                    break
                history.append(earlier)

    def _extend(self, person: int, history: list[ReferenceFrame], other: ReferenceFrame) -> bool:
        """Add the body to `other`, which follows `history` forward or backward in time."""
        if self._propagate_body(person, history[-1], other):
            return True
        if person in self._subject_ids or any(
            person == duplicate_id for duplicate_id, _ in other.duplicate_pairs
        ):
            return False
        known = takewhile(lambda frame: person in frame.bodies, reversed(history))
        if body := extrapolate_exit([frame.bodies[person] for frame in known][::-1], self._size[0]):
            other.bodies[person] = body
        return body is not None

    def _propagate_body(self, person: int, known: ReferenceFrame, other: ReferenceFrame) -> bool:
        """Propagate the body from `known` to the adjacent frame `other`; False on failure."""
        body = known.bodies[person]
        face = other.faces[person] if person in other.faces else _track_face_box(body, known, other)
        if face is None:
            # A person at a side is exiting, and the previous mask covers what remains of them.
            leaving = (
                PersonSegmentation(known.image, body.face_box).is_at_side
                and body.failed_checks < MAX_FAILED_CHECKS
            )
            if leaving:
                other.bodies[person] = replace(body, failed_checks=body.failed_checks + 1)
            return leaving
        if duplicate_ids := [
            other_id
            for other_id, other_body in other.bodies.items()
            if compute_iou(face, other_body.face_box) > DUPLICATE_FACE_IOU
        ]:
            other.duplicate_pairs.append((person, duplicate_ids[0]))
            return False
        segmentation = PersonSegmentation(other.image, face)
        propagated = self._segment_body(person, segmentation)
        # Points drift onto the background or a neighbor, so the pose network must confirm.
        failed_checks = (
            body.failed_checks + 1
            if segmentation.pose_mask is None or _is_inside_other_body(propagated, other)
            else 0
        )
        if propagated.area < MIN_BODY_AREA_SQUARE_FACE_SIZES or failed_checks > MAX_FAILED_CHECKS:
            return False
        other.bodies[person] = replace(propagated, failed_checks=failed_checks)
        return True


def sample_frames(
    frames: Iterator[Frame], plan: Plan, spacing: float = 1
) -> Iterator[tuple[Frame, int]]:
    """Yield (frame, shot index) at regular intervals, and for each shot's first and last frame."""
    shots, source = plan.shots, plan.source
    due, current, skipped_frame = -np.inf, -1, None
    for frame in frames:
        shot, seconds = shots.get_index(frame.pts), source.to_seconds(frame.pts)
        if shot != current and skipped_frame:
            yield skipped_frame, current
        skipped_frame = frame
        if shot != current or seconds >= due:
            yield frame, shot
            due = seconds + REFERENCE_INTERVAL_SECONDS * spacing
            current, skipped_frame = shot, None
    if skipped_frame:
        yield skipped_frame, current


def _flush_references(recent: deque[ReferenceFrame], keep: int) -> Iterator[ReferenceFrame]:
    """Yield all but the newest `keep`, each also excluding the adjacent frames' person masks."""
    while len(recent) > keep:
        reference = recent.popleft()
        for frame, other in ((reference, recent[0]), (recent[0], reference)) if recent else ():
            for person in frame.bodies.keys() & other.bodies.keys():
                frame.excluded_masks.append(
                    other.bodies[person].translate_to(frame.bodies[person].face_box)
                )
        yield reference


def _track_face_box(body: PersonMask, known: ReferenceFrame, other: ReferenceFrame) -> Array | None:
    """Return the face box in `other`, estimated from the upper body's optical flow, or None."""
    size, face_size = get_image_size(known.gray), float(compute_box_sizes(body.face_box))
    inner = cv2.erode(
        body.to_frame_mask(size), None, iterations=round(BODY_INSET_FACE_SIZES * face_size) + 1
    )
    *_, chin = body.face_box
    inner[max(int(chin + UPPER_BODY_FACE_SIZES * face_size), 0) :] = 0
    points = cv2.goodFeaturesToTrack(
        known.gray, maxCorners=30, qualityLevel=0.02, minDistance=3, mask=inner
    )
    if points is None or body.area < MIN_BODY_AREA_SQUARE_FACE_SIZES:
        return None
    tracked_points, status, _ = cv2.calcOpticalFlowPyrLK(
        known.gray, other.gray, points, None, winSize=(11, 11)
    )
    moves = (tracked_points - points)[status.ravel() == 1, 0]
    if len(moves) < MIN_POINT_COUNT:
        return None
    move = np.median(moves, axis=0)
    if np.median(np.abs(moves - move)) > MAX_SCATTER_FACE_SIZES * face_size + EXTRA_SCATTER_PX:
        return None
    face = body.face_box + np.tile(move, 2)
    return (
        face
        if compute_fraction_inside(face + face_size * TORSO_OFFSETS_FACE_SIZES, size) > 0
        else None
    )


def _is_inside_other_body(body: PersonMask, reference: ReferenceFrame) -> bool:
    size = get_image_size(reference.gray)
    body_mask = body.to_frame_mask(size)
    shared = (
        cv2.countNonZero(body_mask & other_body.to_frame_mask(size))
        for other_body in reference.bodies.values()
    )
    return max(shared, default=0) > MAX_CONTAINED_FRACTION * cv2.countNonZero(body_mask)
