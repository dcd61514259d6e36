"""The frame being inpainted, with its people's masks interpolated from the reference frames."""

from functools import cached_property

import cv2
import numpy as np

from blurguard.detection.detections import SAME_FACE_IOU
from blurguard.detection.detector import FaceDetector
from blurguard.detection.preprocessing import BrightenedImage
from blurguard.inpainting.alignment import IDENTITY, estimate_homography
from blurguard.inpainting.feasibility import list_fill_sources
from blurguard.inpainting.hole_filling import fill_hole
from blurguard.inpainting.reference_frames import compute_work_size
from blurguard.inpainting.sliding_window import SlidingWindow
from blurguard.media.frame import Frame
from blurguard.plan.plan import Plan
from blurguard.plan.timeline import TrackSample
from blurguard.segmentation.head_masks import (
    DEFAULT_HEAD_MASK_CONFIG,
    Superellipse,
    build_face_ellipse,
    build_mask_shape,
)
from blurguard.segmentation.person_masks import (
    DEFAULT_PERSON_MASK_CONFIG,
    PersonMask,
    PersonSegmentation,
    dilate_mask,
)
from blurguard.utils.geometry import (
    Array,
    compute_box_scale,
    compute_box_sizes,
    compute_iou,
    interpolate,
)

MIN_DETECTION_SCORE = 0.4
# Lengths are in pixels at the work size.
HOLE_MERGE_RADIUS_PX = 12  # holes this close are filled as one
ADJACENCY_RADIUS_PX = 6
HEAD_MARGIN_PX = 3
SUBJECT_FACE_SCALE = 1.05  # times the face box: the subject's, regardless of the segmenter


class TargetFrame:
    """Builds masks, at the work size, for `frame` and the people `present` in it."""

    def __init__(
        self,
        frame: Frame,
        seconds: float,
        window: SlidingWindow,
        present: list[TrackSample],
        plan: Plan,
        face_detector: FaceDetector,
    ) -> None:
        self.frame, self.seconds, self.window, self._face_detector = (
            frame,
            seconds,
            window,
            face_detector,
        )
        self._size = compute_work_size(plan)
        self._scale = compute_box_scale(plan.source.size, self._size)
        self._present = {
            sample.person.id: sample for sample in present if sample.person.kind != "clear"
        }
        self._references = window.get_bracketing_frames(frame.pts)
        self.anchor = min(self._references, key=lambda reference: abs(reference.pts - frame.pts))
        self.person_ids = {
            person_id for reference in self._references for person_id in reference.bodies
        } | self._present.keys()

    @cached_property
    def image(self) -> Array:
        return self.frame.to_bgr(self._size)

    @cached_property
    def gray(self) -> Array:
        return cv2.cvtColor(self.image, cv2.COLOR_BGR2GRAY)

    @cached_property
    def to_anchor(self) -> Array:
        if self.anchor.pts == self.frame.pts:
            return IDENTITY
        return np.linalg.inv(estimate_homography(self.anchor.gray, self.anchor.corners, self.gray))

    def get_face_box(self, person_id: int) -> Array:
        if person_id in self._present:
            return self._scale * self._present[person_id].box
        known = [reference for reference in self._references if person_id in reference.bodies]
        faces = np.array([reference.bodies[person_id].face_box for reference in known])
        return interpolate(
            np.array([reference.pts for reference in known]), faces, np.array(self.frame.pts)
        )

    def _create_empty_mask(self) -> Array:
        return np.zeros(self._size[::-1], np.uint8)

    def build_body_mask(self, person_ids: set[int], all_people: bool = False) -> Array:
        """Return the masks of `person_ids` from the bracketing frames, moved to their faces."""
        mask = self._create_empty_mask()
        for person_id in person_ids:
            face = self.get_face_box(person_id)
            for reference in self._references:
                if body := reference.bodies.get(person_id):
                    body.translate_to(face).draw(mask, all_people)
        return mask

    def _build_shadow_mask(self, person_ids: set[int]) -> Array:
        mask = self._create_empty_mask()
        for reference in self._references:
            for person_id in person_ids & reference.shadows.keys():
                reference.shadows[person_id].draw(mask)
        return mask & ~self.build_body_mask(self.person_ids - person_ids)

    def _build_head_mask(self, person_ids: set[int]) -> Array:
        mask = self._create_empty_mask()
        for person_id in person_ids & self._present.keys():
            x1, y1, x2, y2 = self.get_face_box(person_id).tolist()
            is_face = self._present[person_id].person.kind == "face"
            _draw(mask, build_mask_shape((x1, y1, x2, y2), is_face))
        return mask

    def build_subject_mask(
        self, subject_ids: set[int], hidden_ids: set[int], with_attached_objects: bool = False
    ) -> Array:
        """Return the mask of `subject_ids`, without any detected face of `hidden_ids`."""
        mask, persistent_mask, pose_mask, faces = (self._create_empty_mask() for _ in range(4))
        for person_id in subject_ids:
            body, all_people, subject_persistent_mask = (
                self._build_tight_mask(person_id),
                self._create_empty_mask(),
                self._build_persistent_mask(person_id),
            )
            body.draw(mask)
            body.draw(all_people, all_people=with_attached_objects)
            mask |= all_people & subject_persistent_mask
            persistent_mask |= subject_persistent_mask
            pose_mask |= cv2.erode(
                self._build_pose_mask(person_id), None, iterations=HEAD_MARGIN_PX
            )
        for person_id in subject_ids & self._present.keys():
            _draw(
                faces, build_face_ellipse(tuple(self.get_face_box(person_id)), SUBJECT_FACE_SCALE)
            )
        overlapping_ids = [
            person_id
            for person_id in sorted(hidden_ids & self._present.keys())
            if cv2.countNonZero(self._build_head_mask({person_id}) & mask)
        ]
        boxes = np.array([self.get_face_box(person_id) for person_id in overlapping_ids]).reshape(
            -1, 4
        )
        detections = self._face_detector.detect_rois(
            BrightenedImage(self.image), boxes, MIN_DETECTION_SCORE
        )
        for person_id, box in zip(overlapping_ids, boxes, strict=True):
            if self._present[person_id].person.kind == "region":
                mask &= ~self._build_head_mask({person_id})
            elif (compute_iou(box, detections) > SAME_FACE_IOU).any():
                _draw(
                    mask,
                    build_face_ellipse(tuple(box), DEFAULT_HEAD_MASK_CONFIG.hidden_face_scale),
                    0,
                )
        # The segmenter adds to a subject the hat or shoulder of anyone who passes just behind.
        heads = dilate_mask(self._build_head_mask(hidden_ids), HEAD_MARGIN_PX)
        bodies = self.build_body_mask(hidden_ids & self.person_ids)
        return mask & (persistent_mask | ~heads) & (persistent_mask | pose_mask | ~bodies) | faces

    def _build_pose_mask(self, person_id: int) -> Array:
        """Reuse the nearest reference frame's, since the network is slow. It may be empty."""
        if person_id not in self.anchor.bodies:
            return self._create_empty_mask()
        return (
            self.anchor.get_pose_mask(person_id)
            .translate_to(self.get_face_box(person_id))
            .to_frame_mask(self._size)
        )

    def _build_tight_mask(self, person_id: int) -> PersonMask:
        segmentation, pose = (
            PersonSegmentation(self.image, self.get_face_box(person_id)),
            self._build_pose_mask(person_id),
        )
        return (
            segmentation.build_guided_mask(
                pose, DEFAULT_PERSON_MASK_CONFIG.pose_dilation_face_sizes
            )
            if pose.any()
            else segmentation.build_tight_mask()
        )

    def find_adjacent_people(self, people: set[int], mask: Array) -> set[int]:
        """Return those of `people` whose body, or whatever persists next to it, is near `mask`."""
        close = cv2.dilate(mask, np.ones((2 * ADJACENCY_RADIUS_PX + 1,) * 2, np.uint8))
        return {
            person_id
            for person_id in people & self.person_ids
            if cv2.countNonZero(self.build_body_mask({person_id}, all_people=True) & mask)
            and cv2.countNonZero(
                (self.build_body_mask({person_id}) | self._build_persistent_mask(person_id)) & close
            )
        }

    def _build_persistent_mask(self, person_id: int) -> Array:
        """Erode the person masks' margin, in which a passer-by would stay visible."""
        face = self.get_face_box(person_id)
        persistent_mask = self.window.build_persistent_mask(
            self.anchor.shot, person_id, self.seconds, face
        )
        config, face_size = DEFAULT_PERSON_MASK_CONFIG, float(compute_box_sizes(face))
        margin = round(config.subject_margin_face_sizes * face_size + config.extra_margin_px)
        return cv2.erode(
            persistent_mask, cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (2 * margin + 1,) * 2)
        )

    def fill(self, removed_ids: set[int], subject_ids: set[int]) -> None:
        """Inpaint `removed_ids` in the frame's planes, preserving the pixels of `subject_ids`."""
        hole = self.build_body_mask(removed_ids) | self._build_head_mask(removed_ids)
        if not cv2.countNonZero(hole):
            return
        adjacent_ids = self.find_adjacent_people(subject_ids, hole)
        hole |= self._build_shadow_mask(removed_ids) & ~self.build_body_mask(
            subject_ids & self.person_ids, all_people=True
        )
        background = ~(self.build_body_mask(self.person_ids, all_people=True) | hole)
        if adjacent_ids:
            hole &= ~self.build_subject_mask(adjacent_ids, removed_ids, with_attached_objects=True)
        sources = list_fill_sources(self.window, self.anchor, self.to_anchor, self.seconds)
        gray, planes = self.gray, self.frame.get_writable_planes().planes
        merged = cv2.dilate(hole, np.ones((2 * HOLE_MERGE_RADIUS_PX + 1,) * 2, np.uint8))
        count, labels = cv2.connectedComponents(merged)
        for label in range(1, count):
            fill_hole(
                gray, hole & cv2.compare(labels, label, cv2.CMP_EQ), background, planes, sources
            )


def _draw(mask: Array, shape: Superellipse, value: int = 255) -> None:
    center, radii = np.array([shape.x, shape.y]), np.array([shape.rx, shape.ry]) + 0.5
    if shape.is_rectangle:
        cv2.rectangle(
            mask,
            *(np.round(center + sign * radii).astype(int).tolist() for sign in (-1, 1)),
            value,
            -1,
        )
    else:
        cv2.ellipse(mask, (center.tolist(), (2 * radii).tolist(), 0), value, -1)
