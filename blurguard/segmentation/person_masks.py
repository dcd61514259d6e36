"""Whole-body masks from a face box, by MediaPipe's selfie segmenter and pose network.

Binary masks are uint8, with values 0 and 255.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import cv2
import numpy as np

from blurguard.detection.mediapipe_graphs import get_mediapipe_segmenter
from blurguard.detection.preprocessing import crop_square
from blurguard.media.frame import downscale
from blurguard.utils.geometry import (
    Array,
    Box,
    Size,
    compute_box_sizes,
    compute_centers,
    get_image_size,
    scale_size,
)

POSE_INPUT_SIDE_PX = 256
MAX_KERNEL_RADIUS_PX = 4  # for a larger dilation, a distance transform is faster


@dataclass(frozen=True)
class PersonMaskConfig:
    """Person segmentation parameters. Boxes and points are offsets from the face's center."""

    crop_box_face_sizes: Box = (-4.5, -1.8, 4.5, 11.0)  # the area that a body may occupy
    # The convex polygon around a typical standing body.
    envelope_face_sizes: tuple[tuple[float, float], ...] = (
        (-1.1, -1.4),
        (1.1, -1.4),
        (2.1, 1.2),
        (2.7, 5),
        (2.7, 10),
        (-2.7, 10),
        (-2.7, 5),
        (-2.1, 1.2),
    )
    seed_box_face_sizes: Box = (-0.8, -0.5, 0.8, 9)  # every component of the body overlaps it
    hip_offset_face_sizes: float = 4.2  # the pose network's crop is centered on the hips
    pose_crop_side_face_sizes: float = 13.0
    hidden_margin_face_sizes: float = 0.22  # for hair and motion blur
    # A wide margin would hide the background next to a subject in every frame.
    subject_margin_face_sizes: float = 0.04
    extra_margin_px: float = 1.5  # added to either margin
    pose_dilation_face_sizes: float = 0.08  # how far inside the body's edge a pose mask may end
    propagated_dilation_face_sizes: float = 0.2  # the same for a mask propagated by optical flow
    guide_erosion_face_sizes: float = 0.15  # how far outside the body's edge either may end
    carried_object_radius_face_sizes: float = 0.6  # how far bags may extend from a pose mask
    side_zone_face_sizes: float = 1.2  # closer to the left or right side, a body is partly cut off
    min_crop_side_px: int = 4
    possible_person_probability: float = 0.3  # per pixel
    confident_person_probability: float = 0.55
    min_pose_face_probability: float = 0.5  # at the face's center, or the pose is someone else's


DEFAULT_PERSON_MASK_CONFIG = PersonMaskConfig()


@dataclass(frozen=True)
class PersonMask:
    """A binary mask of one person, stored as a crop of the frame."""

    face_box: Array  # (4,) in frame pixels
    origin: tuple[int, int]  # (x, y) of the crop's top left corner
    mask: Array
    all_people_mask: Array  # of everyone in the same crop
    failed_checks: int = 0  # consecutive, while the body is tracked beyond its face track

    @property
    def area(self) -> float:
        """The mask's area, in square face sizes."""
        return cv2.countNonZero(self.mask) / float(compute_box_sizes(self.face_box)) ** 2

    def translate_to(self, face_box: Array) -> "PersonMask":
        """Return a copy that is shifted by whole pixels to follow its face to `face_box`."""
        shift = np.round(compute_centers(face_box) - compute_centers(self.face_box))
        x, y = (self.origin + shift).astype(int).tolist()
        return replace(self, face_box=face_box, origin=(x, y))

    def draw(self, frame_mask: Array, all_people: bool = False) -> None:
        """Add `mask`, or `all_people_mask` if `all_people`, to the (H, W) `frame_mask` in place."""
        x, y = self.origin
        mask = (self.all_people_mask if all_people else self.mask)[max(-y, 0) :, max(-x, 0) :]
        target = frame_mask[max(y, 0) :, max(x, 0) :][: mask.shape[0], : mask.shape[1]]
        np.maximum(target, mask[: target.shape[0], : target.shape[1]], out=target)

    def to_frame_mask(self, frame_size: Size) -> Array:
        """Return `mask` as an (H, W) array of `frame_size`."""
        frame_mask = np.zeros(frame_size[::-1], np.uint8)
        self.draw(frame_mask)
        return frame_mask


class PersonSegmentation:
    """Builds masks of the body under the (4,) `face_box` in the (H, W, 3) BGR `image`.

    Each network runs at most once, when a mask first needs it.
    """

    def __init__(
        self, image: Array, face_box: Array, config: PersonMaskConfig = DEFAULT_PERSON_MASK_CONFIG
    ) -> None:
        self._image, self._face_box, self._config = image, face_box, config
        self._center = compute_centers(face_box)
        self._face_size = float(compute_box_sizes(face_box))
        crop_box = self._locate_box(self._center, config.crop_box_face_sizes).astype(int)
        x1, y1, x2, y2 = np.clip(crop_box, 0, np.tile(get_image_size(image), 2)).tolist()
        self._origin, self._crop = (x1, y1), image[y1:y2, x1:x2]
        side_distance = min(self._center[0], image.shape[1] - self._center[0])
        self.is_at_side = side_distance < config.side_zone_face_sizes * self._face_size

    @cached_property
    def _person_probability(self) -> Array:
        """The selfie segmenter's output for the crop.

        It is fast and has fine edges, but includes neighbors and objects such as wheels.
        """
        if min(self._crop.shape[:2]) < self._config.min_crop_side_px:
            return np.zeros((1, 1), np.float32)
        return get_mediapipe_segmenter().segment_people(self._crop)

    @cached_property
    def pose_mask(self) -> Array | None:
        """This person alone, down to the feet, in the crop; None if the pose network finds none."""
        config = self._config
        hips = self._center + np.array([0, config.hip_offset_face_sizes * self._face_size])
        side_px = config.pose_crop_side_face_sizes * self._face_size
        pose_input = _crop_pose_input(self._image, hips, side_px)
        probability = get_mediapipe_segmenter().segment_centered_person(pose_input)
        if probability is None:
            return None
        hip_offset_fraction = config.hip_offset_face_sizes / config.pose_crop_side_face_sizes
        face_row = round(POSE_INPUT_SIDE_PX * (0.5 - hip_offset_fraction))
        if probability[face_row, POSE_INPUT_SIDE_PX // 2] < config.min_pose_face_probability:
            return None
        scale = side_px / POSE_INPUT_SIDE_PX
        x, y = hips - side_px / 2 - self._origin + (scale - 1) / 2
        to_crop = np.array([[scale, 0, x], [0, scale, y]])
        warped = cv2.warpAffine(probability, to_crop, get_image_size(self._person_probability))
        return _threshold(warped, config.possible_person_probability)

    def build_dilated_mask(self, with_pose: bool, is_subject: bool = False) -> PersonMask:
        """Return a high-recall mask, with a margin that is narrow if `is_subject`.

        `with_pose` runs the pose network, which separates the person from neighbors.
        """
        config = self._config
        all_people = _threshold(self._person_probability, config.possible_person_probability)
        if with_pose and self.pose_mask is not None:
            object_radius_px = config.carried_object_radius_face_sizes * self._face_size
            mask = self.pose_mask | (all_people & dilate_mask(self.pose_mask, object_radius_px))
        else:
            mask = self._select_body_components(all_people & self._draw_envelope())
        if self.is_at_side and not is_subject:
            mask = mask | self._draw_envelope()  # both networks miss a body that is half cut off
        margin = config.subject_margin_face_sizes if is_subject else config.hidden_margin_face_sizes
        margin_px = margin * self._face_size + config.extra_margin_px
        return PersonMask(
            self._face_box,
            self._origin,
            dilate_mask(mask, margin_px),
            dilate_mask(all_people | mask, margin_px),
        )

    def build_pose_mask(self) -> PersonMask:
        """Return the pose network's mask, which is empty if it finds nobody."""
        mask = np.zeros((1, 1), np.uint8) if self.pose_mask is None else self.pose_mask
        return PersonMask(self._face_box, self._origin, mask, mask)

    def build_envelope_mask(self) -> PersonMask:
        """Return the polygon around a typical body under this face, without running a network."""
        offsets = np.multiply(self._config.envelope_face_sizes, self._face_size)
        polygon = np.round(self._center - self._origin + offsets).astype(np.int32)
        mask = np.zeros(np.maximum(self._crop.shape[:2], 1), np.uint8)
        cv2.fillConvexPoly(mask, polygon, 255)
        return PersonMask(self._face_box, self._origin, mask, mask)

    def build_tight_mask(self) -> PersonMask:
        """Return a high-precision mask, guided by the pose network."""
        return self._refine_guide(self.pose_mask, self._config.pose_dilation_face_sizes)

    def build_guided_mask(self, guide_mask: Array, dilation_face_sizes: float) -> PersonMask:
        """Return a high-precision mask, guided by an earlier mask instead of the pose network.

        `guide_mask` has the image's size. The result may exceed it by `dilation_face_sizes`.
        """
        (x, y), (height, width) = self._origin, self._person_probability.shape
        guide = guide_mask[y : y + height, x : x + width]
        is_complete = guide.shape == (height, width)
        return self._refine_guide(guide if is_complete else None, dilation_face_sizes)

    def _refine_guide(self, guide: Array | None, dilation_face_sizes: float) -> PersonMask:
        all_people = _threshold(self._person_probability, self._config.confident_person_probability)
        if guide is None:
            mask = all_people & self._draw_envelope()
        else:
            mask = all_people & dilate_mask(guide, dilation_face_sizes * self._face_size + 1)
            erosion_px = round(self._config.guide_erosion_face_sizes * self._face_size) + 1
            mask |= cv2.erode(guide, None, iterations=erosion_px)
        return PersonMask(self._face_box, self._origin, mask, all_people)

    def _draw_envelope(self) -> Array:
        height, width = self._person_probability.shape
        return self.build_envelope_mask().mask[:height, :width]

    def _select_body_components(self, mask: Array) -> Array:
        seed_box = self._locate_box(self._center - self._origin, self._config.seed_box_face_sizes)
        x1, y1, x2, y2 = np.maximum(seed_box, 0).astype(int)
        seeds = np.zeros_like(mask)
        seeds[y1:y2, x1:x2] = 255
        return select_components(mask, seeds)

    def _locate_box(self, center: Array, offsets_face_sizes: Box) -> Array:
        return np.round(np.tile(center, 2) + np.multiply(offsets_face_sizes, self._face_size))


def build_box_mask(box: Array, frame_size: Size) -> PersonMask:
    """Return a mask that fills the (4,) `box` and one pixel around it, clipped to `frame_size`."""
    padded_box = np.round(box + np.array([-1, -1, 1, 1])).astype(int)
    x1, y1, x2, y2 = np.clip(padded_box, 0, np.tile(frame_size, 2))
    mask = np.full((max(y2 - y1, 1), max(x2 - x1, 1)), 255, np.uint8)
    return PersonMask(box, (x1, y1), mask, mask)


def dilate_mask(mask: Array, radius_px: float) -> Array:
    """Return the binary `mask` dilated by a disk of `radius_px`."""
    if radius_px <= MAX_KERNEL_RADIUS_PX:
        kernel = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (2 * round(radius_px) + 1,) * 2)
        return cv2.dilate(mask, kernel)
    return ~_threshold(cv2.distanceTransform(~mask, cv2.DIST_L2, 3), radius_px)


def select_components(mask: Array, seeds: Array) -> Array:
    """Return the connected components of the binary `mask` that overlap the mask `seeds`."""
    label_count, labels = cv2.connectedComponents(mask)
    label_values = np.zeros(label_count, np.uint8)
    label_values[labels[seeds > 0]] = 255
    label_values[0] = 0
    return label_values.take(labels)


def _threshold(values: Array, threshold: float) -> Array:
    """Avoid `cv2.compare`, which treats the tiny crop of someone nearly off screen as a scalar."""
    return (values > threshold).view(np.uint8) * np.uint8(255)


def _crop_pose_input(image: Array, center: Array, side_px: float) -> Array:
    """Downscale first where needed, which is much faster than an anti-aliased warp."""
    if side_px < 2 * POSE_INPUT_SIDE_PX:
        return crop_square(image, center, side_px, POSE_INPUT_SIDE_PX)
    image_size = get_image_size(image)
    downscaled = downscale(image, scale_size(image_size, POSE_INPUT_SIDE_PX / side_px))
    scaled_center = center * np.divide(get_image_size(downscaled), image_size)
    return crop_square(downscaled, scaled_center, POSE_INPUT_SIDE_PX, POSE_INPUT_SIDE_PX)
