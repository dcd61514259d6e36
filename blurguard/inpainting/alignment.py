"""Aligns two images of one scene: a homography first, then optical flow interpolated over gaps."""

import cv2
import numpy as np

from blurguard.media.frame import downscale
from blurguard.utils.geometry import Array, as_float32, get_image_size

IDENTITY = np.eye(3)
MIN_MOTION_PX = 0.15  # less is noise, and resampling would only blur
MAX_WARP_ERROR_PX = 0.1  # allowed for a faster approximation of a warp
MIN_POINT_COUNT = 12
ALIGNED_DIFFERENCE_LEVELS = 1.5  # images with a smaller mean difference are already aligned
FLOW_CELL_PX = 5  # the grid spacing of an interpolated flow
MAX_AREA_RATIO = 5  # for a plausible homography, in either direction
MIN_PYRAMID_SIDE_PX = 6
FULL_CONFIDENCE_FRACTION = 0.5  # a pixel with this weight takes nothing from the coarser level
MIN_FLOW_SIDE_PX = 32
MIN_FLOW_AREA_PX = 200
FULL_TEXTURE_LEVELS = 8  # the Laplacian magnitude at which a cell's flow has full confidence
FLOW_CONFIDENCE = 0.3  # below FULL_CONFIDENCE_FRACTION, so that even the best cells are smoothed


def detect_corners(gray: Array, usable: Array) -> Array:
    """Return the (N, 1, 2) corners of `gray` within the mask `usable`."""
    points = cv2.goodFeaturesToTrack(
        gray[::2, ::2], maxCorners=200, qualityLevel=0.003, minDistance=8, mask=usable[::2, ::2]
    )
    return np.zeros((0, 1, 2), np.float32) if points is None else points * 2


def estimate_homography(
    source: Array, points: Array, target: Array, initial_matrix: Array = IDENTITY
) -> Array:
    """Return the homography from gray `source` to `target`, by tracking background `points`.

    On failure, return `initial_matrix`.
    """
    if len(points) < MIN_POINT_COUNT:
        return initial_matrix
    start = cv2.perspectiveTransform(points, initial_matrix)
    tracked_points, status, _ = cv2.calcOpticalFlowPyrLK(
        source,
        target,
        points,
        start,
        winSize=(15, 15),
        maxLevel=3,
        flags=cv2.OPTFLOW_USE_INITIAL_FLOW,
    )
    points, tracked_points = points[status.ravel() == 1], tracked_points[status.ravel() == 1]
    if len(points) < MIN_POINT_COUNT:
        return initial_matrix
    if np.median(np.linalg.norm(tracked_points - points, axis=-1)) < MIN_MOTION_PX:
        return IDENTITY
    matrix, _ = cv2.findHomography(
        points, tracked_points, cv2.RANSAC, ransacReprojThreshold=1.0, maxIters=200
    )
    return (
        matrix
        if matrix is not None and is_plausible_homography(matrix, source.shape)
        else initial_matrix
    )


def is_plausible_homography(matrix: Array, shape: tuple[int, ...]) -> bool:
    """Return whether `matrix` neither folds an image of `shape` nor changes its scale greatly."""
    (height, width), (x, y, w) = shape[:2], matrix[2].tolist()
    depths = w, x * width + w, y * height + w, x * width + y * height + w
    if min(depths) <= 0:
        return False
    area = cv2.determinant(matrix)
    return area / max(depths) ** 3 > 1 / MAX_AREA_RATIO and area / min(depths) ** 3 < MAX_AREA_RATIO


def build_resize_matrix(before: tuple[int, ...], after: tuple[int, ...]) -> Array:
    """Return the homography from an image of size `before` to the same image at size `after`."""
    sx, sy = after[0] / before[0], after[1] / before[1]
    return np.array([[sx, 0, (sx - 1) / 2], [0, sy, (sy - 1) / 2], [0, 0, 1]])


def warp(image: Array, to_image: Array, size: tuple[int, ...], mask: bool = False) -> Array:
    """Return `image` at `size`, sampled through the homography `to_image`; binary if `mask`."""
    interpolation, border = (
        (cv2.INTER_NEAREST, cv2.BORDER_CONSTANT)
        if mask
        else (cv2.INTER_LINEAR, cv2.BORDER_REPLICATE)
    )
    flags, (width, height) = interpolation | cv2.WARP_INVERSE_MAP, size
    # Most camera motion is nearly affine, and a tripod's is whole pixels. Both warp far faster.
    corners = [(0, 0), (width, 0), (0, height), (width, height)]
    a, b, c, d = (_project_point(to_image, x, y) for x, y in corners)
    if (
        abs(a + d - b - c) > 4 * MAX_WARP_ERROR_PX
        or abs(_project_point(to_image, width / 2, height / 2) - (a + d) / 2) > MAX_WARP_ERROR_PX
    ):
        return cv2.warpPerspective(image, to_image, size, flags=flags, borderMode=border)
    left, top = round(a.real), round(a.imag)
    part = image[max(top, 0) : top + height, max(left, 0) : left + width]
    errors = (
        to - complex(left + x, top + y) for to, (x, y) in zip((a, b, c, d), corners, strict=True)
    )
    if (
        min(left, top) >= 0
        and get_image_size(part) == tuple(size)
        and max(map(abs, errors)) < MAX_WARP_ERROR_PX
    ):
        return part.copy()
    dx, dy = (b - a + d - c) / (2 * width), (c - a + d - b) / (2 * height)
    origin = (a + b + c + d) / 4 - dx * width / 2 - dy * height / 2
    affine = np.array([[dx.real, dy.real, origin.real], [dx.imag, dy.imag, origin.imag]])
    return cv2.warpAffine(image, affine, size, flags=flags, borderMode=border)


def _project_point(matrix: Array, x: float, y: float) -> complex:
    dx, dy, depth = (row[0] * x + row[1] * y + row[2] for row in matrix.tolist())
    return complex(dx, dy) / (depth or 1e-9)


def interpolate_unknown(values: Array, known: Array) -> Array:
    """Return (H, W, C) `values`, interpolated where the (H, W) confidence `known` is low."""
    known = known[..., None]
    levels = [np.concatenate([np.atleast_3d(values) * known, known], axis=2, dtype=np.float32)]
    while max(levels[-1].shape[:2]) > MIN_PYRAMID_SIDE_PX:
        levels.append(cv2.pyrDown(levels[-1]))
    total = levels[-1].sum(axis=(0, 1))
    smooth = np.zeros_like(levels[-1]) + total / max(total[-1], 1e-12)
    for level in reversed(levels):
        if smooth.shape != level.shape:
            smooth = cv2.pyrUp(smooth, dstsize=get_image_size(level))
        weight = level[..., -1:]
        confidence = np.minimum(weight / FULL_CONFIDENCE_FRACTION, 1)
        smooth += (level / np.maximum(weight, 1e-12) - smooth) * confidence
    return smooth[..., :-1].astype(np.float32)


def estimate_residual_flow(target: Array, warped: Array, usable: Array) -> Array | None:
    """Return the parallax from `target` to `warped`, interpolated outside the mask `usable`.

    The flow is on a coarse grid, in fractions of the image's sides, or None if negligible.
    """
    if min(target.shape) < MIN_FLOW_SIDE_PX or cv2.countNonZero(usable) < MIN_FLOW_AREA_PX:
        return None
    if cv2.mean(cv2.absdiff(target, warped), usable)[0] < ALIGNED_DIFFERENCE_LEVELS:
        return None
    # Make the images equal outside `usable`, so that people's edges do not distort the flow.
    patched = cv2.copyTo(target, usable, warped.copy())
    matcher = cv2.DISOpticalFlow_create(cv2.DISOPTICAL_FLOW_PRESET_ULTRAFAST)
    matcher.setFinestScale(1)
    cells = target.shape[1] // FLOW_CELL_PX, target.shape[0] // FLOW_CELL_PX
    flow = cv2.resize(matcher.calc(patched, warped, None), cells)
    texture = downscale(cv2.convertScaleAbs(cv2.Laplacian(patched, cv2.CV_16S)), cells)
    clear = cv2.erode(downscale(usable, cells), None) == 255
    known = clear * np.minimum(texture / FULL_TEXTURE_LEVELS, 1) ** 2
    if np.square(flow).sum(axis=2).ravel() @ known.ravel() <= MIN_MOTION_PX**2 * known.sum():
        return None
    return interpolate_unknown(flow, FLOW_CONFIDENCE * known) / as_float32(get_image_size(target))
