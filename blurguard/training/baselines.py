"""What the classifier is compared with: simpler methods, and the features of Nishida's thesis."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

from blurguard.classification.features import FeatureSample
from blurguard.features.embedding import FaceEmbedder, align_face
from blurguard.tracking.cooccurrence import LinkedTracks
from blurguard.tracking.scan import Scan
from blurguard.training.dataset import Label, LabeledClip, TrainingExample
from blurguard.utils.geometry import Array, compute_box_sizes, compute_centers

AppearanceFeature = Literal["histogram", "embedding"]
Predictor = Callable[[FeatureSample], Array]  # returns a subject logit per face

# The thesis's window: 100 frames on either side, at 30 frames per second.
TRAJECTORY_OFFSETS_SECONDS = np.arange(-100, 100) / 30
HISTOGRAM_BIN_COUNT = 50  # per channel
EMBEDDING_WIDTH = 128
INNER_FACE_REGION = np.s_[:, 16:-8, 20:-20]  # of a stack of aligned faces; excludes the background


@dataclass(frozen=True)
class BaselineConfig:
    max_svm_faces: int = 3000  # the training cost is quadratic
    svm_logit_scale: float = 2.0  # converts a margin to a logit

    # Nakashima's CRF.
    spatial_weight: float = 1.5  # between faces in one frame
    temporal_weight: float = 1.5  # between one person's consecutive samples
    mean_field_iterations: int = 10
    motion_radius_seconds: float = 0.5  # over which two faces' displacements are compared
    log_size_variance: float = 0.1  # between subjects in one frame

    # The thesis's features. The gains bring them to about unit scale.
    embeddings_per_track: int = 2
    embedding_gain: float = 10
    size_gain: float = 4


DEFAULT_BASELINE_CONFIG = BaselineConfig()


def fit_svm(
    examples: Sequence[TrainingExample], config: BaselineConfig = DEFAULT_BASELINE_CONFIG
) -> Predictor:
    """Return a predictor that is an RBF SVM fitted to the labelled faces of `examples`."""

    def stack_features(sample: FeatureSample) -> Array:
        return np.hstack([sample.motion, sample.appearance])

    features = np.concatenate([stack_features(example.sample) for example in examples])
    labels = np.concatenate([example.labels for example in examples])
    indexes = np.random.default_rng(0).permutation(np.flatnonzero(labels != Label.UNKNOWN))
    indexes = indexes[: config.max_svm_faces]
    svm = make_pipeline(StandardScaler(), SVC(class_weight="balanced"))
    svm.fit(features[indexes], labels[indexes])
    return lambda sample: config.svm_logit_scale * svm.decision_function(stack_features(sample))


def classify_by_size(clip: LabeledClip, sample: FeatureSample, min_size_fraction: float) -> Array:
    """Return 1 per face of at least `min_size_fraction` of the largest in `sample`, else -1."""
    sizes = compute_box_sizes(_interpolate_boxes(clip, sample))
    return np.where(sizes >= min_size_fraction * sizes.max(), 1.0, -1.0)


def apply_nakashima_crf(
    clip: LabeledClip,
    samples: Sequence[FeatureSample],
    unary_logits: list[Array],
    config: BaselineConfig = DEFAULT_BASELINE_CONFIG,
) -> list[Array]:
    """Return `unary_logits`, one array per sample of `clip`, after mean-field inference.

    The CRF favors subjects of similar size and motion within a frame, and stable labels over time.
    """
    couplings = [_compute_coupling(clip, sample, config) for sample in samples]
    beliefs = np.full((len(samples) + 2, len(clip.people)), 0.5)  # padded in time
    logits = list(unary_logits)
    for _ in range(config.mean_field_iterations):
        for index, (sample, coupling) in enumerate(zip(samples, couplings, strict=True)):
            previous, current, following = beliefs[index : index + 3, sample.person_indexes]
            spatial_term = coupling @ current / max(current.sum() - 1, 1)
            temporal_term = 2 * config.temporal_weight * (previous + following - 1)
            logits[index] = unary_logits[index] + spatial_term + temporal_term
            beliefs[index + 1, sample.person_indexes] = 1 / (1 + np.exp(-logits[index]))
    return logits


def _compute_coupling(clip: LabeledClip, sample: FeatureSample, config: BaselineConfig) -> Array:
    """Return (faces, faces) weights, positive for faces of similar size and displacement."""
    sizes = compute_box_sizes(_interpolate_boxes(clip, sample))
    moves = compute_centers(_interpolate_boxes(clip, sample, config.motion_radius_seconds))
    moves -= compute_centers(_interpolate_boxes(clip, sample, -config.motion_radius_seconds))
    distances = np.log(sizes / sizes[:, None]) ** 2 / config.log_size_variance
    distances += np.square(moves - moves[:, None]).sum(axis=-1) / (sizes * sizes[:, None])
    return config.spatial_weight * (2 * np.exp(-distances) - 1) * (1 - np.eye(len(sizes)))


def _interpolate_boxes(
    clip: LabeledClip, sample: FeatureSample, offset_seconds: float = 0
) -> Array:
    pts = sample.pts + offset_seconds / clip.scan.seconds_per_pts
    tracks = (
        next(track for track in clip.people[index] if track.pts[-1] >= sample.pts)
        for index in sample.person_indexes
    )
    return np.array([track.interpolate_boxes(pts) for track in tracks])


@dataclass(frozen=True)
class AppearanceObserver:
    """A `TrackObserver` that records the thesis's appearance features of each track."""

    embedder: FaceEmbedder | None
    config: BaselineConfig = DEFAULT_BASELINE_CONFIG

    def capture(self, image: Array, detection: Array) -> Array:
        """Return the aligned crop of `detection` in the BGR `image`."""
        return align_face(image, detection)

    def summarize(self, captures: list[Array]) -> list[dict[str, Array]]:
        """Return the RGB histogram of `captures` and, given an embedder, their mean embedding."""
        if not captures:
            return []
        pixels = np.array(captures)[INNER_FACE_REGION].reshape(-1, 3)
        bins = pixels.astype(int) * HISTOGRAM_BIN_COUNT // 256
        counts = [np.bincount(channel, minlength=HISTOGRAM_BIN_COUNT) for channel in bins.T[::-1]]
        features = {"histogram": np.concatenate(counts) * HISTOGRAM_BIN_COUNT / len(pixels)}
        if self.embedder:
            stride = -(-len(captures) // self.config.embeddings_per_track)
            embeddings = [self.embedder.embed(face) for face in captures[::stride]]
            features["embedding"] = self.config.embedding_gain * np.mean(embeddings, axis=0)
        return [features]


def compute_thesis_samples(
    clip: LabeledClip,
    samples: list[FeatureSample],
    appearance_feature: AppearanceFeature,
    config: BaselineConfig = DEFAULT_BASELINE_CONFIG,
) -> list[FeatureSample]:
    """Return `samples` with the thesis's trajectories and `appearance_feature` as their features.

    `clip` must have been scanned with an `AppearanceObserver`.
    """
    vectors_by_person = [
        [observation[appearance_feature] for track in tracks for observation in track.observations]
        for tracks in clip.people
    ]
    width = 3 * HISTOGRAM_BIN_COUNT if appearance_feature == "histogram" else EMBEDDING_WIDTH
    appearance = np.array(
        [np.mean(vectors or [np.zeros(width)], axis=0) for vectors in vectors_by_person], np.float32
    )
    thesis_samples = []
    for sample in samples:
        indexes = sample.person_indexes
        trajectories = [
            _compute_trajectory(clip.scan, clip.people[index], sample.pts, config.size_gain)
            for index in indexes
        ]
        motion = np.array(trajectories, np.float32)
        thesis_samples.append(FeatureSample(sample.pts, indexes, motion, appearance[indexes]))
    return thesis_samples


def _compute_trajectory(scan: Scan, tracks: LinkedTracks, pts: int, size_gain: float) -> Array:
    """Return x, y and size over the window around `pts`: 600 values, 0 where there is no track."""
    window_pts = pts + TRAJECTORY_OFFSETS_SECONDS / scan.seconds_per_pts
    trajectory = np.zeros((len(window_pts), 3))
    for track in tracks:
        in_track = (window_pts >= track.pts[0]) & (window_pts <= track.pts[-1])
        boxes = track.interpolate_boxes(window_pts[in_track])
        sizes = size_gain * compute_box_sizes(boxes) / scan.size[1]
        trajectory[in_track] = np.column_stack([compute_centers(boxes) / scan.size, sizes])
    return trajectory.ravel()
