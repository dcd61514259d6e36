"""Person masks for every frame: segmented at intervals, and propagated by optical flow between."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from math import ceil, floor

import cv2
import numpy as np

from blurguard.media.frame import FramePlanes, downscale
from blurguard.segmentation.head_masks import compute_face_size
from blurguard.segmentation.person_masks import (
    DEFAULT_PERSON_MASK_CONFIG,
    PersonMaskConfig,
    PersonSegmentation,
)
from blurguard.segmentation.roi import to_storage_order
from blurguard.utils.geometry import (
    Array,
    Box,
    Size,
    as_float32,
    compute_union_box,
    get_image_size,
    scale_size,
)

MIN_FLOW_SIDE_PX = 32  # DIS optical flow needs images at least this large

Window = tuple[slice, slice]  # rows, columns


@dataclass(frozen=True)
class PropagationConfig:
    """Refresh intervals and resolution of a propagated mask. Pixels are the matte's."""

    person_mask: PersonMaskConfig = DEFAULT_PERSON_MASK_CONFIG
    pose_interval_seconds: float = 1.3  # between runs of the pose network
    segmentation_interval_seconds: float = 0.42  # between runs of the faster selfie segmenter
    flow_interval_seconds: float = 0.05
    max_frame_gap_seconds: float = 0.15  # a mask that is unused for longer is discarded
    face_size_px: int = 36
    max_area_px: int = 280 * 200
    flow_margin_px: int = 16  # around an active box: what may enter the box soon is propagated too
    edge_blur_kernel_px: Size = (3, 3)


DEFAULT_PROPAGATION_CONFIG = PropagationConfig()


@dataclass
class PropagatedMask:
    """A low-resolution soft mask of one person, with the state needed to propagate it."""

    crop_box: Box  # the area that `matte` covers, in whole frame pixels
    gray: Array  # the crop at the matte's size, each pixel as of its last propagation
    matte: Array  # (H, W) uint8
    face_box: Box  # at the last propagation
    last_pose_seconds: float
    last_segmentation_seconds: float
    last_flow_seconds: float
    last_request_seconds: float
    shift: tuple[float, float] = (0, 0)  # the face's motion since `face_box`, applied to `matte`

    @property
    def _scale(self) -> tuple[float, float]:
        (x1, y1, x2, y2), (width, height) = self.crop_box, get_image_size(self.matte)
        return width / (x2 - x1), height / (y2 - y1)

    def compute_window(self, box: Box, margin_px: int = 1) -> Window:
        """Return the slices of `matte` under the frame area `box`, padded by `margin_px`."""
        scale_x, scale_y = self._scale
        left, top = self.crop_box[0] + self.shift[0], self.crop_box[1] + self.shift[1]
        x1, y1, x2, y2 = box
        return (
            _make_slice((y1 - top) * scale_y - margin_px, (y2 - top) * scale_y + margin_px),
            _make_slice((x1 - left) * scale_x - margin_px, (x2 - left) * scale_x + margin_px),
        )

    def find_overlap(self, box: Box, margin_px: int = 1) -> Box | None:
        """Return the frame bounds of the mask within `compute_window(box, margin_px)`, if any."""
        rows, columns = self.compute_window(box, margin_px)
        overlap = self.matte[rows, columns]
        x, y, width, height = cv2.boundingRect(overlap) if overlap.size else (0, 0, 0, 0)
        if not width:
            return None
        scale_x, scale_y = self._scale
        left = self.crop_box[0] + self.shift[0] + (columns.start + x) / scale_x
        top = self.crop_box[1] + self.shift[1] + (rows.start + y) / scale_y
        return left, top, left + width / scale_x, top + height / scale_y

    def sample_grid(self, xs: Array, ys: Array) -> Array:
        """Return the (H, W) uint8 matte at evenly spaced frame coordinates `xs` and `ys`."""
        (scale_x, scale_y), (x1, y1, x2, y2) = self._scale, self.crop_box
        step_x, step_y = (float(axis[-1] - axis[0]) / max(len(axis) - 1, 1) for axis in (xs, ys))
        left, top = xs[0] - x1 - self.shift[0], ys[0] - y1 - self.shift[1]
        to_matte = np.array(
            [
                [step_x * scale_x, 0, left * scale_x - 0.5],
                [0, step_y * scale_y, top * scale_y - 0.5],
            ]
        )
        flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        samples = cv2.warpAffine(
            self.matte, to_matte, (len(xs), len(ys)), None, flags, cv2.BORDER_REPLICATE
        )
        samples[(ys < y1) | (ys > y2)] = 0
        samples[:, (xs < x1) | (xs > x2)] = 0
        return samples

    def propagate(self, frame_planes: FramePlanes, window: Window) -> None:
        """Warp `window` of the matte to the frame in `frame_planes`, by backward optical flow."""
        previous = self.gray[window]
        current = _crop_gray(frame_planes, self.crop_box, get_image_size(self.gray))[window]
        estimator = cv2.DISOpticalFlow_create(cv2.DISOPTICAL_FLOW_PRESET_ULTRAFAST)
        estimator.setFinestScale(1)
        flow_map = estimator.calc(current.copy(), previous.copy(), None)
        flow_map[..., 0] += np.arange(current.shape[1], dtype=np.float32) + window[1].start
        flow_map[..., 1] += np.arange(current.shape[0], dtype=np.float32)[:, None] + window[0].start
        warped = cv2.remap(self.matte, flow_map, None, cv2.INTER_LINEAR, None, cv2.BORDER_REPLICATE)
        self.matte[window], previous[:], self.shift = warped, current, (0, 0)

    def translate_to(self, face_box: Box) -> None:
        """Shift the matte rigidly to follow its face to `face_box`."""
        x1, y1, x2, y2 = (new - old for old, new in zip(self.face_box, face_box, strict=True))
        self.shift = (x1 + x2) / 2, (y1 + y2) / 2


class MaskPropagator:
    """Keeps each person's mask current, at the lowest cost, over frames given in time order."""

    def __init__(self, config: PropagationConfig = DEFAULT_PROPAGATION_CONFIG) -> None:
        self._config = config
        # The frame size is part of the key, because a stream can change its resolution.
        self._masks: dict[tuple[Hashable, Size], PropagatedMask] = {}

    def update_mask(
        self,
        person_key: Hashable,
        face_box: Box,
        active_boxes: list[Box],
        frame_planes: FramePlanes,
        get_image: Callable[[], Array],
        seconds: float,
    ) -> PropagatedMask:
        """Return the mask of `person_key`, whose face is at `face_box`, in the frame at `seconds`.

        It is accurate only near `active_boxes`, and valid until the next call. `get_image` returns
        `frame_planes` as BGR, and is called only if a network runs.
        """
        config = self._config
        self._masks = {
            key: mask
            for key, mask in self._masks.items()
            if 0 <= seconds - mask.last_request_seconds <= config.max_frame_gap_seconds
        }
        mask = self._masks.get((person_key, frame_planes.size))
        if mask is None or seconds - mask.last_pose_seconds > config.pose_interval_seconds:
            mask = self._segment(frame_planes, get_image(), face_box, seconds, None)
        else:
            mask.translate_to(face_box)
            overlaps = self._find_overlaps_to_refresh(mask, active_boxes, seconds)
            segmentation_age = seconds - mask.last_segmentation_seconds
            if overlaps and segmentation_age > config.segmentation_interval_seconds:
                mask.propagate(frame_planes, np.s_[0:, 0:])
                mask = self._segment(frame_planes, get_image(), face_box, seconds, mask)
            elif overlaps:
                flow_box = compute_union_box([*overlaps, face_box])
                mask.propagate(frame_planes, self._compute_flow_window(mask, flow_box))
                mask.face_box, mask.last_flow_seconds = face_box, seconds
        mask.last_request_seconds = seconds
        self._masks[person_key, frame_planes.size] = mask
        return mask

    def _find_overlaps_to_refresh(
        self, mask: PropagatedMask, active_boxes: list[Box], seconds: float
    ) -> list[Box]:
        if seconds - mask.last_flow_seconds < self._config.flow_interval_seconds:
            return []
        margin_px = self._config.flow_margin_px
        return [overlap for box in active_boxes if (overlap := mask.find_overlap(box, margin_px))]

    def _compute_flow_window(self, mask: PropagatedMask, box: Box) -> Window:
        """Return the window around `box`, extended to `MIN_FLOW_SIDE_PX` on each axis."""
        window, slices = mask.compute_window(box, self._config.flow_margin_px), []
        for span, length in zip(window, mask.matte.shape, strict=True):
            start = min(span.start, length - MIN_FLOW_SIDE_PX)
            slices.append(slice(start, max(span.stop, start + MIN_FLOW_SIDE_PX)))
        return slices[0], slices[1]

    def _segment(
        self,
        frame_planes: FramePlanes,
        image: Array,
        face_box: Box,
        seconds: float,
        guide: PropagatedMask | None,
    ) -> PropagatedMask:
        """Return a new mask. Given a `guide`, the pose network does not run."""
        config = self._config
        crop_box = compute_crop_box(face_box, frame_planes.size, config.person_mask)
        x1, y1, x2, y2 = crop_box
        crop_size = x2 - x1, y2 - y1
        scale = min(
            config.face_size_px / compute_face_size(face_box),
            (config.max_area_px / (crop_size[0] * crop_size[1])) ** 0.5,
        )
        matte_size = scale_size(crop_size, scale, MIN_FLOW_SIDE_PX)
        crop = downscale(image[int(y1) : int(y2), int(x1) : int(x2)], matte_size)
        steps = np.divide(crop_size, matte_size)
        crop_face_box = (np.array(face_box) - (x1, y1, x1, y1)) / np.tile(steps, 2)
        segmentation = PersonSegmentation(crop, crop_face_box, config.person_mask)
        if guide:
            xs, ys = (
                as_float32((np.arange(count) + 0.5) * step + start)
                for count, step, start in zip(matte_size, steps, (x1, y1), strict=True)
            )
            person_mask = segmentation.build_guided_mask(
                cv2.compare(guide.sample_grid(xs, ys), 255 / 2, cv2.CMP_GT),
                config.person_mask.propagated_dilation_face_sizes,
            )
        else:
            person_mask = segmentation.build_tight_mask()
        return PropagatedMask(
            crop_box=crop_box,
            gray=_crop_gray(frame_planes, crop_box, matte_size),
            matte=cv2.blur(person_mask.to_frame_mask(matte_size), config.edge_blur_kernel_px),
            face_box=face_box,
            last_pose_seconds=guide.last_pose_seconds if guide else seconds,
            last_segmentation_seconds=seconds,
            last_flow_seconds=seconds,
            last_request_seconds=seconds,
        )


def expand_face_box(face_box: Box, offsets_face_sizes: Box) -> Box:
    """Return the box whose edges are at `offsets_face_sizes` from the center of `face_box`."""
    size = compute_face_size(face_box)
    x, y = (face_box[0] + face_box[2]) / 2, (face_box[1] + face_box[3]) / 2
    left, top, right, bottom = offsets_face_sizes
    return x + size * left, y + size * top, x + size * right, y + size * bottom


def compute_crop_box(face_box: Box, frame_size: Size, config: PersonMaskConfig) -> Box:
    """Return the whole pixels within `frame_size` that the body under `face_box` may occupy."""
    edges = zip(expand_face_box(face_box, config.crop_box_face_sizes), frame_size * 2, strict=True)
    x1, y1, x2, y2 = (round(min(max(edge, 0), limit)) for edge, limit in edges)
    return x1, y1, x2, y2


def _make_slice(start: float, stop: float) -> slice:
    return slice(max(floor(start), 0), max(ceil(stop), 0))


def _crop_gray(frame_planes: FramePlanes, crop_box: Box, size: Size) -> Array:
    """Return `crop_box` of the first plane as uint8 at `size`, which avoids a color conversion."""
    x1, y1, x2, y2 = map(int, crop_box)
    crop, gray = frame_planes.planes[0][y1:y2, x1:x2], np.empty(size[::-1], np.uint8)
    target = to_storage_order(gray, crop)
    downscaled = downscale(to_storage_order(crop, crop), get_image_size(target))
    target[:] = downscaled >> (frame_planes.max_value.bit_length() - 8)
    return gray
