"""Camera motion between sampled frames, and the residual flow that it does not explain."""

from dataclasses import dataclass

import cv2
import numpy as np

from blurguard.detection.preprocessing import BrightenedImage
from blurguard.tracking.config import CameraMotionConfig
from blurguard.utils.geometry import (
    Array,
    Size,
    compute_box_dimensions,
    compute_centers,
    make_boxes,
)

IDENTITY_TRANSFORM = np.eye(2, 3)


@dataclass(frozen=True)
class FrameMotion:
    """The motion from one sampled frame to the next."""

    camera_transform: Array  # (2, 3): maps the background to the later frame, in frame pixels
    residual_integral: Array | None = None  # integral image of the residual flow magnitude
    flow_scale: float = 1  # frame pixels per pixel of `residual_integral`

    def measure_residual_flow(self, boxes: Array) -> Array:
        """Return the (N,) mean residual flow magnitude inside `boxes` (N, 4), in frame pixels."""
        integral = self.residual_integral
        if integral is None:
            return np.zeros(len(boxes))
        height, width = integral.shape
        edges = (boxes / self.flow_scale + (0, 0, 1, 1)).astype(int)
        max_edges = (width - 2, height - 2, width - 1, height - 1)
        x1, y1, x2, y2 = np.minimum(np.maximum(edges, (0, 0, 1, 1)), max_edges).T
        sums = integral[y2, x2] - integral[y1, x2] - integral[y2, x1] + integral[y1, x1]
        return sums / np.maximum((x2 - x1) * (y2 - y1), 1) * self.flow_scale


def warp_boxes(boxes: Array, camera_transform: Array) -> Array:
    """Return where `boxes` (N, 4) that are fixed to the background lie after `camera_transform`."""
    centers = compute_centers(boxes) @ camera_transform[:, :2].T + camera_transform[:, 2]
    return make_boxes(centers, compute_box_dimensions(boxes) * _compute_zoom(camera_transform))


class MotionEstimator:
    """Fits a similarity transform to the DIS optical flow between successive frames."""

    def __init__(self, frame_size: Size, config: CameraMotionConfig) -> None:
        width, height = frame_size
        self._config = config
        self._scale = (width * height / config.flow_pixels) ** 0.5
        self._flow_size = (
            max(round(width / self._scale), config.min_flow_side_px),
            max(round(height / self._scale), config.min_flow_side_px),
        )
        self._flow = cv2.DISOpticalFlow_create(cv2.DISOPTICAL_FLOW_PRESET_ULTRAFAST)
        self._flow.setFinestScale(1)
        self._flow.setPatchStride(config.patch_stride_px)
        coordinates = np.meshgrid(*map(np.arange, self._flow_size))
        self._points = np.stack(coordinates, axis=-1).astype(np.float32)
        self._previous: Array | None = None

    def estimate(self, image: BrightenedImage, starts_shot: bool) -> FrameMotion:
        """Return the motion from the previous image to `image`; none if it `starts_shot`."""
        current = image.to_gray(self._flow_size)
        previous, self._previous = self._previous, current
        if previous is None or starts_shot:
            return FrameMotion(IDENTITY_TRANSFORM)
        config, stride = self._config, self._config.fit_stride_px
        targets = self._points + self._flow.calc(previous, current, None)
        grid = np.s_[stride // 2 :: stride, stride // 2 :: stride]
        transform, _ = cv2.estimateAffinePartial2D(
            self._points[grid].reshape(-1, 2),
            targets[grid].reshape(-1, 2),
            ransacReprojThreshold=config.ransac_threshold_px,
            maxIters=config.max_ransac_iterations,
        )
        if transform is None or not config.min_zoom < _compute_zoom(transform) < config.max_zoom:
            transform = IDENTITY_TRANSFORM
        residual = cv2.magnitude(*cv2.split(targets - cv2.transform(self._points, transform)))
        return FrameMotion(transform * (1, 1, self._scale), cv2.integral(residual), self._scale)


def _compute_zoom(transform: Array) -> float:
    return np.hypot(transform[0, 0], transform[0, 1])
