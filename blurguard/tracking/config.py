"""The inputs of a scan other than the media: its models, and the tunables of its stages.

A face size is the side of the square that has the same area as the face's box.
"""

from dataclasses import dataclass

from blurguard.detection.detections import CONFIDENT_SCORE, HIGH_CONFIDENCE_SCORE
from blurguard.detection.detector import FaceDetector
from blurguard.detection.schedule import DEFAULT_SCHEDULE_CONFIG, ScheduleConfig
from blurguard.detection.shot_boundaries import DEFAULT_SHOT_BOUNDARY_CONFIG, ShotBoundaryConfig
from blurguard.features.dinov2 import Dinov2Encoder
from blurguard.features.embedding import (
    DEFAULT_FACE_QUALITY_CONFIG,
    FaceEmbedder,
    FaceQualityConfig,
)
from blurguard.tracking.tracks import TrackObserver
from blurguard.utils.geometry import Box


@dataclass(frozen=True)
class ModelBundle:
    """Models used by `scan_video`. A field set to None disables that feature."""

    face_detector: FaceDetector
    context_encoder: Dinov2Encoder | None = None
    face_embedder: FaceEmbedder | None = None
    observer: TrackObserver | None = None


@dataclass(frozen=True)
class SamplingConfig:
    """Which frames are analyzed, and how far decoding and detection run ahead of the tracker."""

    sample_interval_seconds: float = 0.075  # tracks are updated 10 to 13 times per second
    detection_interval_seconds: float = 0.29  # full-frame detection runs about 3 times per second
    decode_prefetch_frames: int = 4
    # Sampled frames are prefetched so that no core idles during one slow detection.
    min_prefetch_frames: int = 6
    max_prefetch_frames: int = 24
    prefetch_pixels: int = 24_000_000  # in all prefetched frames together
    max_detection_threads: int = 6  # more would outrun the tracker, and each holds images
    max_feature_threads: int = 2


@dataclass(frozen=True)
class CameraMotionConfig:
    """Dense optical flow, and the similarity transform fitted to it. Pixels are the flow's."""

    flow_pixels: int = 256 * 144
    min_flow_side_px: int = 64
    patch_stride_px: int = 7
    fit_stride_px: int = 10  # between the points to which the transform is fitted
    ransac_threshold_px: float = 0.7
    max_ransac_iterations: int = 60
    # Between two sampled frames. Outside this range, the fit has failed.
    min_zoom: float = 0.7
    max_zoom: float = 1.4


@dataclass(frozen=True)
class TrackingConfig:
    """Track lifetime, the motion model, ROI detection and association."""

    # Detection scores.
    min_new_track_score: float = 0.4  # the better of the full-frame and the ROI score
    confident_score: float = CONFIDENT_SCORE  # earns the long timeout, KCF, coasting, wider ROIs
    min_nested_face_score: float = 0.75  # a separate face, even inside another detection
    stable_score: float = 0.78  # not expected to vanish; if it does, suspect roll or a timelapse

    # Lifetime.
    history_seconds: float = 1.2  # backward tracking of a new face; also the overlap of segments
    timeout_seconds: float = 1.0  # since the last detection of a confident track
    short_timeout_seconds: float = 0.3  # for other tracks, and for all in backward tracking
    padding_seconds: float = 0.35  # kept before a track's first detection and after its last

    # The motion model. The weights of the measured and previous velocity sum to under 1: drag.
    max_prediction_seconds: float = 0.4  # for which a face is assumed to keep its velocity
    fast_motion_face_sizes: float = 0.4  # per sampled frame
    fast_measured_weight: float = 0.9
    fast_previous_weight: float = 0.098
    slow_measured_weight: float = 0.5
    slow_previous_weight: float = 0.35
    jump_face_sizes: float = 0.8  # a larger prediction error may be an identity switch

    # KCF propagates a box while its face is undetected.
    min_kcf_face_px: int = 14
    min_kcf_response: float = 0.3
    max_kcf_failures: int = 3  # consecutive; after that, the face is assumed to be occluded

    # In a crowd, small and steady faces coast on their predictions between full-frame detections.
    min_crowd_tracks: int = 6
    max_coasting_face_px: int = 48
    max_coasting_motion_face_sizes: float = 0.12  # per sampled frame
    always_coasting_face_px: int = 12  # a smaller face coasts at any speed

    # Extra ROIs for a face that may have rolled, or moved faster than predicted.
    roll_step_degrees: int = 30  # tried in both directions
    min_rolled_face_px: int = 24
    roll_score_penalty: float = 0.05  # so that noise does not give an upright face a roll
    recovery_offset_face_sizes: float = 1.35  # to the left and right of the prediction

    # The cost of associating a detection with a track.
    max_match_cost: float = 1.0
    match_radius_face_sizes: float = 0.8  # costs 1; grows by 1 per second between the two frames
    log_size_cost: float = 1.2  # per unit of log size ratio
    recovery_log_size_cost: float = 1.5
    missed_track_cost: float = 0.15
    low_score_cost: float = 0.15  # per unit by which the track's and detection's scores are under 1
    nested_area_fraction: float = 0.7  # of the smaller box inside the larger one


@dataclass(frozen=True)
class FeatureExtractionConfig:
    """Per-frame measurements, and the budget for the context encoder and the face embedder."""

    crossing_iou: float = 0.1  # between two tracks, above which they may swap identities
    body_region_face_sizes: Box = (-1.3, 0.5, 1.3, 5)  # relative to the face's center

    # A token bucket limits inference calls. Elapsed time adds `time_refill_fraction` of the rate,
    # and cuts add the rest, because they introduce new people.
    inferences_per_minute: int = 60
    bucket_capacity: int = 3
    time_refill_fraction: float = 0.4

    # Each track is due for a sample at exponentially growing intervals.
    initial_interval_seconds: float = 0.5
    max_interval_seconds: float = 20
    interval_growth_factor: float = 3
    max_incidental_samples: int = 16  # from then on, a track is sampled only when it is due

    # Only a face whose verdict could change triggers an inference.
    high_confidence_score: float = HIGH_CONFIDENCE_SCORE
    max_subject_size_ratio: float = 2.5  # beside a face this much larger, a face is a passer-by
    min_subject_size_fraction: float = 0.018  # of the geometric mean of the frame's sides
    min_crowd_faces: int = 5  # among this many, one more false-positive mask does not matter

    max_embeddings_per_track: int = 3
    max_embeddings_per_inference: int = 3
    face_quality: FaceQualityConfig = DEFAULT_FACE_QUALITY_CONFIG


@dataclass(frozen=True)
class FinalizationConfig:
    """Rejection, smoothing and splitting of finished tracklets."""

    min_face_probability: float = 0.1  # `false_positives` judges the tracks above it
    # A flicker has few detections, although it lasted long enough for more.
    min_flicker_face_probability: float = 0.2
    max_flicker_detections: int = 2
    min_flicker_frames: int = 7  # sampled
    min_split_track_score: float = 0.7  # keeps a split-off track whatever its face probability

    size_smoothing_seconds: float = 0.1
    size_smoothing_iterations: int = 3
    position_smoothing_seconds: float = 0.09
    max_smoothing_shift_face_sizes: float = 0.06

    # A tracklet is split where its colors change more than one person's can.
    switch_window_descriptors: int = 3  # compared on each side
    switch_color_distance: float = 0.42
    # After a missed detection or a crossing. Linking repairs an unnecessary split.
    ambiguous_switch_color_distance: float = 0.25


@dataclass(frozen=True)
class TimelapseConfig:
    """Detection of timelapse ranges, which are scanned again at every frame."""

    window_radius_seconds: float = 1.0
    # Any one suffices: (minimum count, minimum fraction) of stable tracks that jump or vanish.
    jump_thresholds: tuple[tuple[int, float], ...] = ((7, 0.5), (3, 0.8))
    steady_detection_fraction: float = 0.8  # of its frames; such a track survives the second scan


@dataclass(frozen=True)
class ScanConfig:
    """The tunables of every stage of `scan_video`."""

    sampling: SamplingConfig = SamplingConfig()
    shot_boundaries: ShotBoundaryConfig = DEFAULT_SHOT_BOUNDARY_CONFIG
    schedule: ScheduleConfig = DEFAULT_SCHEDULE_CONFIG
    camera_motion: CameraMotionConfig = CameraMotionConfig()
    tracking: TrackingConfig = TrackingConfig()
    features: FeatureExtractionConfig = FeatureExtractionConfig()
    finalization: FinalizationConfig = FinalizationConfig()
    timelapse: TimelapseConfig = TimelapseConfig()
    # Of a box at a panorama's left edge inside a box at the right edge, for the two to be one face.
    seam_duplicate_area_fraction: float = 0.6


DEFAULT_SCAN_CONFIG = ScanConfig()
