"""Turns a tracklet into smoothed tracks that each show one person."""

from itertools import pairwise

import numpy as np

from blurguard.features.descriptor import compute_color_distance
from blurguard.runtime.model_store import load_calibration
from blurguard.tracking.config import FinalizationConfig
from blurguard.tracking.tracks import (
    DescriptorRecords,
    FaceTrack,
    FeatureSample,
    FrameRecords,
    Tracklet,
    TrackObserver,
)
from blurguard.utils.geometry import (
    Array,
    compute_box_dimensions,
    compute_box_sizes,
    compute_centers,
    interpolate,
    make_boxes,
)

# The keys of the `face_probability` calibration, in the order of the feature vector.
FACE_PROBABILITY_FEATURES = (
    "max_full_frame_score",
    "mean_full_frame_score",
    "mean_detection_score",
    "log_size_px",
)
CALIBRATED_SIZE_RANGE_PX = (20, 100)


def finalize_tracklet(
    tracklet: Tracklet,
    seconds_per_pts: float,
    padding_seconds: float | None,
    observer: TrackObserver | None,
    config: FinalizationConfig,
) -> list[FaceTrack]:
    """Return the tracks in `tracklet`: none for a false positive, several if it switched person.

    Propagated boxes are kept for `padding_seconds` around the detections, or not at all if None.
    """
    frames = tracklet.unpack_frames()
    full_frame_pts = np.array(tracklet.full_frame_pts)
    full_frame_scores = np.array(tracklet.full_frame_scores)
    if not _is_plausible_face(frames, full_frame_scores, config):
        return []
    frames = _trim_and_smooth(frames, seconds_per_pts, padding_seconds, config)
    descriptors = tracklet.unpack_descriptors()
    feature_samples = tracklet.wait_for_features()

    tracks = []
    last_index = len(frames.pts) - 1
    switches = _find_identity_switches(frames, descriptors, config)
    for first, last in pairwise([0, *switches, last_index]):
        # Adjacent tracks share one sampled frame, so that no frame falls between them.
        section = FrameRecords(*(values[first : last + 1] for values in frames))
        start_pts = frames.pts[first]
        stop_pts = frames.pts[last] + 1 if last == last_index else frames.pts[last]
        scores = full_frame_scores[(full_frame_pts >= start_pts) & (full_frame_pts < stop_pts)]
        # A split-off section may be where the tracklet drifted from the face onto something else.
        probability = _compute_face_probability(section, scores)
        has_high_score = section.scores.max() >= config.min_split_track_score
        if not (probability >= config.min_face_probability or has_high_score):
            continue

        in_section = (descriptors.pts >= start_pts) & (descriptors.pts < stop_pts)
        descriptor_pts = descriptors.pts[in_section]
        captures = tracklet.captures.values()
        observations = [item.observation for item in captures if item.pts in descriptor_pts]
        samples = [sample for sample in feature_samples if start_pts <= sample.pts < stop_pts]
        context_features, context_sample_count = _average_context_features(samples)
        track = FaceTrack(
            # Copies, because a view would keep the arrays of the entire tracklet alive.
            section.pts.copy(),
            section.boxes.copy(),
            section.scores.copy(),
            section.residual_flow.copy(),
            descriptors.attributes[in_section],
            _summarize_histograms(descriptors.color_histograms[in_section], config),
            probability,
            observations=observer.summarize(observations) if observer else (),
            context_features=context_features,
            context_sample_count=context_sample_count,
            embeddings=tuple(item.embedding for item in samples if item.embedding is not None),
            full_frame_scores=(float(scores.max()), float(scores.mean())),
            roll_angles=section.roll_angles.copy() if section.roll_angles.any() else None,
        )
        tracks.append(track)
    return tracks


def compute_face_probability_features(
    scores: Array, full_frame_scores: tuple[float, float], boxes: Array
) -> Array:
    """Return the (4,) float64 vector that `FACE_PROBABILITY_FEATURES` names.

    `scores` (N,) and `boxes` (N, 4) are a track's; `full_frame_scores` is (maximum, mean).
    """
    size_px = np.clip(np.median(compute_box_sizes(boxes)), *CALIBRATED_SIZE_RANGE_PX)
    return np.array([*full_frame_scores, scores[scores > 0].mean(), np.log(size_px)], float)


def compute_track_probability_features(track: FaceTrack) -> Array:
    """Return the (4,) feature vector behind `track.face_probability`, for refitting."""
    return compute_face_probability_features(track.scores, track.full_frame_scores, track.boxes)


def _compute_face_probability(frames: FrameRecords, full_frame_scores: Array) -> float:
    """Return the probability that a track shows a face, not a hand or a wheel.

    ROI detection overrates any object, so full-frame scores weigh more in total. A low score
    counts more against a large face.
    """
    summary = full_frame_scores.max(), full_frame_scores.mean()
    features = compute_face_probability_features(frames.scores, summary, frames.boxes)
    coefficients = load_calibration().face_probability
    weights = [coefficients[name] for name in FACE_PROBABILITY_FEATURES]
    max_term, mean_term, detection_term, size_term = features * weights
    logit = detection_term + (max_term + mean_term) + size_term + coefficients["bias"]
    return float(1 / (1 + np.exp(-logit)))


def _is_plausible_face(
    frames: FrameRecords, full_frame_scores: Array, config: FinalizationConfig
) -> bool:
    is_flicker = (
        np.count_nonzero(frames.scores) <= config.max_flicker_detections
        and len(frames.scores) >= config.min_flicker_frames
    )
    threshold = config.min_flicker_face_probability if is_flicker else config.min_face_probability
    return _compute_face_probability(frames, full_frame_scores) >= threshold


def _trim_and_smooth(
    frames: FrameRecords,
    seconds_per_pts: float,
    padding_seconds: float | None,
    config: FinalizationConfig,
) -> FrameRecords:
    seconds = frames.pts * seconds_per_pts
    first, last = np.flatnonzero(frames.scores)[[0, -1]]
    start, stop = first, last + 1
    if padding_seconds is not None:  # the padding is at least one sampled frame at each end
        start = max(min(np.searchsorted(seconds, seconds[first] - padding_seconds), first - 1), 0)
        stop = max(np.searchsorted(seconds, seconds[last] + padding_seconds), last + 2)
    trimmed = FrameRecords(*(values[start:stop] for values in frames))
    boxes = _smooth_boxes(trimmed.boxes, seconds[start:stop], config)
    return trimmed._replace(boxes=boxes.astype(np.float32))


def _smooth_boxes(boxes: Array, seconds: Array, config: FinalizationConfig) -> Array:
    """Smooth sizes strongly, as they change slowly, and positions lightly, so as never to lag."""
    if len(boxes) < 3:
        return boxes

    def add_neighbors(values: Array, offset_seconds: float) -> Array:
        before = interpolate(seconds, values, seconds - offset_seconds)
        return before + interpolate(seconds, values, seconds + offset_seconds)

    centers, dimensions = compute_centers(boxes), compute_box_dimensions(boxes)
    for _ in range(config.size_smoothing_iterations):
        dimensions = (dimensions + add_neighbors(dimensions, config.size_smoothing_seconds)) / 3
    neighbor_means = add_neighbors(centers, config.position_smoothing_seconds) / 2
    max_shifts = config.max_smoothing_shift_face_sizes * compute_box_sizes(boxes)[:, None]
    shifts = np.clip((neighbor_means - centers) / 2, -max_shifts, max_shifts)
    return make_boxes(centers + shifts, dimensions)


def _find_identity_switches(
    frames: FrameRecords, descriptors: DescriptorRecords, config: FinalizationConfig
) -> list[int]:
    """Return the indexes into `frames` at which the colors change more than one person's can."""
    count, window = len(descriptors.pts), config.switch_window_descriptors
    if count < 2:
        return []
    histograms = descriptors.color_histograms
    padded = np.concatenate([np.zeros_like(histograms[:1]), histograms])
    prefix_sums = np.cumsum(padded, axis=0, dtype=float)
    boundaries = np.arange(1, count)
    before = prefix_sums[boundaries] - prefix_sums[np.maximum(boundaries - window, 0)]
    after = prefix_sums[np.minimum(boundaries + window, count)] - prefix_sums[boundaries]

    frame_indexes = np.searchsorted(frames.pts, descriptors.pts)
    ambiguous_counts = np.cumsum((frames.scores == 0) | frames.is_ambiguous)
    thresholds = np.where(
        np.diff(ambiguous_counts[frame_indexes]) > 0,
        config.ambiguous_switch_color_distance,
        config.switch_color_distance,
    )
    ratios = compute_color_distance(before, after) / thresholds
    switches = set()
    while ratios.max() > 1:
        peak = int(ratios.argmax())
        ratios[max(peak - window + 1, 0) : peak + window] = 0
        # The switch is at the lowest score between the two descriptors.
        start, stop = frame_indexes[peak] + 1, frame_indexes[peak + 1] + 1
        switches.add(int(start + frames.scores[start:stop].argmin()))
    return sorted(switches - {len(frames.pts) - 1})


def _summarize_histograms(histograms: Array, config: FinalizationConfig) -> Array:
    window = config.switch_window_descriptors
    groups = (histograms[:window], histograms, histograms[-window:])
    return np.stack([group.mean(axis=0) for group in groups]).astype(np.float16)


def _average_context_features(samples: list[FeatureSample]) -> tuple[Array | None, int]:
    """Return the mean context features of `samples`, or None, and how many samples have them."""
    rows = [sample.context_features for sample in samples if sample.context_features is not None]
    if not rows:
        return None, 0
    return np.mean(rows, axis=0, dtype=np.float32).astype(np.float16), len(rows)
