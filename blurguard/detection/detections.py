"""The detection array format, and geometric operations on it.

Detections are float32 arrays of shape (N, 16). A row holds a box (x1, y1, x2, y2), a score, five
(x, y) landmarks, and the face's roll angle. Coordinates are in pixels.
"""

import cv2
import numpy as np

from blurguard.utils.geometry import (
    Array,
    as_float32,
    compute_box_dimensions,
    compute_centers,
    compute_iou,
    make_boxes,
)

BOX = slice(0, 4)
SCORE = 4
LANDMARKS = slice(5, 15)
RIGHT_EYE = slice(5, 7)
LEFT_EYE = slice(7, 9)
NOSE = slice(9, 11)
RIGHT_MOUTH_CORNER = slice(11, 13)
LEFT_MOUTH_CORNER = slice(13, 15)
ROLL = 15  # degrees clockwise from upright

_COLUMN_AXES = np.array([0, 1, 0, 1, 0, *[0, 1] * 5, 0])  # 0 for x, 1 for y
_X_COLUMNS = [0, 2, *range(5, 15, 2)]
_MIRRORED_COLUMNS = [2, 1, 0, 3, SCORE, 7, 8, 5, 6, 9, 10, 13, 14, 11, 12, ROLL]

DETECTION_WIDTH = len(_COLUMN_AXES)
NO_DETECTIONS = np.zeros((0, DETECTION_WIDTH), np.float32)
FACE_BOX_SHAPE_FACE_SIZES = np.array([0.87, 1.15])  # width and height of a typical box

# Properties of the detectors' output, which several stages share.
NMS_IOU = 0.35
SAME_FACE_IOU = 0.3  # above this, boxes from two different sources show one face
CONFIDENT_SCORE = 0.6  # more likely a face than not
HIGH_CONFIDENCE_SCORE = 0.8  # a face on the evidence of this one detection


def suppress_duplicates(detections: Array, max_iou: float = NMS_IOU) -> Array:
    """Return the rows of `detections` that survive non-maximum suppression, best score first.

    Only the box and score columns are required.
    """
    if len(detections) < 2:
        return detections
    rectangles = detections[:, BOX].astype(float)
    rectangles[:, 2:] -= rectangles[:, :2]
    # OpenCV drops rows whose score is 0.
    scores = np.maximum(detections[:, SCORE], np.finfo(np.float32).tiny)
    return detections[cv2.dnn.NMSBoxes(rectangles, scores, 0, max_iou)]


def find_overlapping_scores(
    boxes: Array, detections: Array, min_iou: float = SAME_FACE_IOU
) -> Array:
    """Return, for each of `boxes` (N, 4+), the best score of the `detections` that overlap it.

    The result has shape (N,), and is 0 where no IoU exceeds `min_iou`.
    """
    overlaps = compute_iou(boxes[:, None], detections) > min_iou
    return (overlaps * detections[:, SCORE]).max(axis=1, initial=0)


def transform_detections(
    detections: Array, scale: Array | float, offset: Array | tuple[float, float]
) -> Array:
    """Return `detections` with coordinates multiplied by `scale`, then shifted by `offset`.

    This maps from a resized crop to the full image. Both are either shared by all rows, or given
    per row with shapes (N,) and (N, 2).
    """
    offsets = np.reshape(offset, (-1, 2))
    transformed = as_float32(detections * np.reshape(scale, (-1, 1)) + offsets[:, _COLUMN_AXES])
    transformed[:, [SCORE, ROLL]] = detections[:, [SCORE, ROLL]]
    return transformed


def mirror_detections(detections: Array, image_width_px: float) -> Array:
    """Return `detections` flipped horizontally, with left and right landmarks swapped."""
    mirrored = detections[:, _MIRRORED_COLUMNS]
    mirrored[:, _X_COLUMNS] = image_width_px - mirrored[:, _X_COLUMNS]
    mirrored[:, ROLL] = 0 - mirrored[:, ROLL]  # unary minus would give -0.0
    return mirrored


def rotate_detections(
    detections: Array, degrees: Array | float, source_pivot: Array, target_pivot: Array
) -> Array:
    """Return `detections` rotated clockwise by `degrees`, which also becomes their roll angle.

    This is the inverse of `rotate_image`. The (x, y) point `source_pivot` maps to `target_pivot`.
    The angle and both pivots may be given per row.
    """
    count = len(detections)
    radians = np.radians(np.broadcast_to(degrees, count))[:, None]
    cos, sin = np.cos(radians), np.sin(radians)
    points = np.hstack([compute_centers(detections), detections[:, LANDMARKS]]).reshape(count, 6, 2)
    x, y = (points - np.reshape(source_pivot, (-1, 1, 2))).transpose(2, 0, 1)
    points = np.stack([x * cos - y * sin, x * sin + y * cos], -1)
    points = points + np.reshape(target_pivot, (-1, 1, 2))
    # The new box bounds the rotated ellipse that is inscribed in the old one.
    dimensions = compute_box_dimensions(detections)
    rotated = detections.copy()
    rotated[:, BOX] = make_boxes(
        points[:, 0], np.hypot(dimensions * cos, dimensions[:, ::-1] * sin)
    )
    rotated[:, LANDMARKS] = points[:, 1:].reshape(count, 10)
    rotated[:, ROLL] = (np.degrees(radians[:, 0]) + 180) % 360 - 180
    return rotated


def compute_down_vector(roll_degrees: float) -> Array:
    """Return the (x, y) unit vector from a face with `roll_degrees` toward its chest."""
    return np.array([-np.sin(np.radians(roll_degrees)), np.cos(np.radians(roll_degrees))])
