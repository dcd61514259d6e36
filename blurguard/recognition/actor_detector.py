"""Gandhi and Ronfard's actor detector: finds known people by their blobs, face visible or not."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from blurguard.detection.detections import FACE_BOX_SHAPE_FACE_SIZES, SCORE, suppress_duplicates
from blurguard.media.frame import downscale
from blurguard.recognition.actor_model import NECK_OFFSET_FACE_SIZES, ActorModel
from blurguard.recognition.descriptors import (
    BLOB_POSITION_COLUMNS,
    CROP_OFFSET_FACE_SIZES,
    FACE_BAND_INDEX,
    compute_color_descriptor,
    compute_descriptor_distance,
    crop_upper_body,
    detect_blobs,
    rescale_blobs,
)
from blurguard.recognition.gallery import AppearanceGallery, compute_match_logit
from blurguard.utils.geometry import (
    Array,
    Size,
    compute_box_sizes,
    compute_centers,
    compute_fit_scale,
    compute_iou,
    get_image_size,
    make_boxes,
    scale_size,
)


@dataclass(frozen=True)
class ActorDetectorConfig:
    """Tunables of the actor detector. Symbols in the comments are the paper's."""

    min_face_px: float = 14  # the image is downscaled until the smallest face sought has this size
    max_image_pixels: int = 420 * 236
    scale_step_ratio: float = 1.35
    window_stride_face_sizes: float = 0.3
    windows_per_scale: int = 80
    nms_iou: float = 0.3
    max_upright_detections: int = 6  # per actor, after non-maximum suppression
    max_inverted_detections: int = 2
    inverted_penalty_logit: float = 1.0  # people are seldom upside down
    min_score_logit: float = -1.7  # t0
    persistence_probability: float = 0.9  # l11
    entry_probability: float = 0.2  # l01
    displacement_std_face_sizes: float = 2.0  # the square root of the position covariance
    same_person_iou: float = 0.25  # above this, two actors' detections are of one person


DEFAULT_ACTOR_DETECTOR_CONFIG = ActorDetectorConfig()


@dataclass(frozen=True)
class ActorQuery:
    """A known person to search for."""

    gallery: AppearanceGallery
    face_size_range_px: tuple[float, float]  # the minimum and maximum to search


@dataclass(frozen=True)
class ActorDetection:
    """A possible position of an actor."""

    box: Array  # (4,) pixels: where the face is, or would be if it were visible
    score: float  # a logit


def detect_actors(
    image: Array,
    queries: Sequence[ActorQuery],
    config: ActorDetectorConfig = DEFAULT_ACTOR_DETECTOR_CONFIG,
) -> list[list[ActorDetection]]:
    """Return the best detections in the BGR `image` for each of `queries`, upright or inverted."""
    image_size = get_image_size(image)
    min_face_size_px = min(query.face_size_range_px[0] for query in queries)
    scale = min(
        config.min_face_px / min_face_size_px,
        compute_fit_scale(image_size, config.max_image_pixels),
    )
    small_image = downscale(image, scale_size(image_size, scale))
    blobs = rescale_blobs(detect_blobs(small_image), (0, 0), scale)
    # A rotation by 180 degrees changes no blob's color, size or shape.
    inverted_blobs = blobs.copy()
    inverted_blobs[:, BLOB_POSITION_COLUMNS] = image_size - blobs[:, BLOB_POSITION_COLUMNS]
    orientations = (
        (False, blobs, config.max_upright_detections),
        (True, inverted_blobs, config.max_inverted_detections),
    )
    return [
        [
            _verify_window(image, query.gallery, window, is_inverted, config)
            for is_inverted, oriented_blobs, max_count in orientations
            for window in _search_scales(oriented_blobs, query, image_size, config)[:max_count]
        ]
        for query in queries
    ]


def _search_scales(
    blobs: Array, query: ActorQuery, image_size: Size, config: ActorDetectorConfig
) -> Array:
    """Return (N, 5) rows of box and blob score, after non-maximum suppression."""
    min_size_px, max_size_px = query.face_size_range_px
    scale_count = round(np.log(max_size_px / min_size_px) / np.log(config.scale_step_ratio)) + 1
    windows = [
        _search_scale(blobs, query.gallery.actor_model, image_size, face_size_px, config)
        for face_size_px in np.geomspace(min_size_px, max_size_px, scale_count)
    ]
    return suppress_duplicates(np.concatenate(windows), config.nms_iou)


def _search_scale(
    blobs: Array,
    model: ActorModel,
    image_size: Size,
    face_size_px: float,
    config: ActorDetectorConfig,
) -> Array:
    """Return (N, 5) rows of box and blob score for the best sliding windows of one face size."""
    matches = model.match_blobs(rescale_blobs(blobs, (0, 0), face_size_px))
    stride = config.window_stride_face_sizes
    axes = (np.arange(0, side_px / face_size_px + stride, stride) for side_px in image_size)
    grid = np.stack(np.meshgrid(*axes), axis=-1).reshape(-1, 2)
    necks = model.select_windows(matches, grid, config.windows_per_scale)
    boxes = make_boxes(
        (necks - NECK_OFFSET_FACE_SIZES) * face_size_px,
        np.tile(FACE_BOX_SHAPE_FACE_SIZES * face_size_px, (len(necks), 1)),
    )
    return np.column_stack([boxes, model.score_windows(matches, necks)])


def _verify_window(
    image: Array,
    gallery: AppearanceGallery,
    window: Array,
    is_inverted: bool,
    config: ActorDetectorConfig,
) -> ActorDetection:
    """Rescore `window` with the color descriptor, because blobs alone are too few to be sure."""
    width, height = get_image_size(image)
    center, size_px = compute_centers(window), float(compute_box_sizes(window))
    margins_face_sizes = center[1] / size_px, (height - center[1]) / size_px
    if is_inverted:
        center = (width, height) - center
        shifted_center = center - (0, 2 * CROP_OFFSET_FACE_SIZES * size_px)  # the body is above
        upper_body = crop_upper_body(image, shifted_center, size_px)[::-1, ::-1]
    else:
        upper_body = crop_upper_body(image, center, size_px)
    front_descriptor = compute_color_descriptor(
        np.ascontiguousarray(upper_body), margins_face_sizes
    )
    back_descriptor = front_descriptor.copy()
    back_descriptor[FACE_BAND_INDEX] = np.nan  # from behind, hair is in place of the face
    distance = compute_descriptor_distance(
        gallery.color_descriptors[:, None], np.array([front_descriptor, back_descriptor])
    ).min()
    penalty = config.inverted_penalty_logit if is_inverted else 0.0
    score = float(compute_match_logit(distance, window[SCORE])) - penalty
    return ActorDetection(make_boxes(center, FACE_BOX_SHAPE_FACE_SIZES * size_px), score)


def measure_displacement(box: Array, reference_box: Array) -> Array:
    """Return the distance between the centers of two boxes, in face sizes of `reference_box`."""
    distance_px = np.linalg.norm(compute_centers(box) - compute_centers(reference_box))
    return distance_px / compute_box_sizes(reference_box)


def apply_position_prior(
    detections: list[ActorDetection],
    previous_box: Array | None,
    config: ActorDetectorConfig = DEFAULT_ACTOR_DETECTOR_CONFIG,
) -> list[ActorDetection]:
    """Return `detections` with the scores raised near `previous_box`, the actor's last position."""
    if previous_box is None:
        return detections

    def apply_prior(detection: ActorDetection) -> ActorDetection:
        displacement = measure_displacement(detection.box, previous_box)
        proximity = np.exp(-((displacement / config.displacement_std_face_sizes) ** 2))
        prior = max(config.persistence_probability * proximity, config.entry_probability)
        log_ratio = float(np.log(prior / config.entry_probability))
        return ActorDetection(detection.box, detection.score + log_ratio)

    return list(map(apply_prior, detections))


def assign_detections(
    detections_by_actor: list[list[ActorDetection]],
    config: ActorDetectorConfig = DEFAULT_ACTOR_DETECTOR_CONFIG,
) -> list[ActorDetection | None]:
    """Return one detection or None for each list in `detections_by_actor`.

    No two actors get the same person, and the sum of the scores above the threshold is maximal.
    """
    actor_count = len(detections_by_actor)
    ranked = sorted(
        (
            (actor_index, detection)
            for actor_index, detections in enumerate(detections_by_actor)
            for detection in detections
            if detection.score > config.min_score_logit
        ),
        key=lambda entry: -entry[1].score,
    )
    person_boxes: list[Array] = []  # overlapping detections are clustered into people
    best_detections: dict[tuple[int, int], ActorDetection] = {}  # by actor index and person index
    for actor_index, detection in ranked:
        overlapping_indexes = (
            index
            for index, box in enumerate(person_boxes)
            if compute_iou(box, detection.box) > config.same_person_iou
        )
        person_index = next(overlapping_indexes, len(person_boxes))
        if person_index == len(person_boxes):
            person_boxes.append(detection.box)
        best_detections.setdefault((actor_index, person_index), detection)
    if actor_count == 1:  # the first is the best, and importing scipy takes half a second
        return [best_detections.get((0, 0))]
    from scipy.optimize import linear_sum_assignment

    gains = np.zeros((actor_count, len(person_boxes)))
    for indexes, detection in best_detections.items():
        gains[indexes] = detection.score - config.min_score_logit
    assignment = dict(zip(*linear_sum_assignment(gains, maximize=True), strict=True))
    return [best_detections.get((index, assignment.get(index, -1))) for index in range(actor_count)]
