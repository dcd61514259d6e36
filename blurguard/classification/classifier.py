"""Each person's subject probability, from the DNN-CRF and the DINOv2 context features."""

import json
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np

from blurguard.classification.crf import CRF_LOGIT_COLUMN, PERSON_FEATURE_COUNT, OnnxCrf
from blurguard.classification.features import iter_feature_samples
from blurguard.classification.policy import DEFAULT_POLICY_CONFIG, PolicyConfig, clamp_logits
from blurguard.errors import SetupError
from blurguard.features.dinov2 import CONTEXT_FEATURE_COUNT, TOKEN_COLUMNS
from blurguard.reid.similarity import average_context_features
from blurguard.runtime.model_store import locate_bundled_model
from blurguard.tracking.cooccurrence import (
    LinkedTracks,
    TrackIntervalIndex,
    compute_median_face_size,
    get_pts_range,
)
from blurguard.tracking.scan import Scan
from blurguard.utils.filesystem import hash_file
from blurguard.utils.geometry import Array
from blurguard.utils.logistic import ContextFeatureRows, LogisticModel, sigmoid

logger = logging.getLogger(__name__)

CLASSIFIER_FILE = "importance.onnx"
MODEL_FORMAT = "2"  # identifies the features that a trained model expects


@dataclass(frozen=True)
class ClassifierConfig:
    """Tunables of `Classifier`.

    People with similar context features tend to share a role, such as dancers or their audience,
    so each logit is smoothed toward those of similar people who are on screen near that time.
    """

    smoothing_radius_seconds: float = 10
    smoothing_weight: float = 3  # of an identical neighbor, where the person themselves has 1
    smoothing_cosine_distance: float = 0.08  # over which that weight falls by a factor of e
    # Likewise in log face size: a crowd behind an interview has another role, however similar.
    smoothing_log_size: float = 0.5
    max_smoothing_gain_logit: float = 0.7  # so that similarity to a subject tips only a close call
    max_context_mean_square: float = 1.8  # of standardized features; above is out of distribution
    policy: PolicyConfig = DEFAULT_POLICY_CONFIG


DEFAULT_CLASSIFIER_CONFIG = ClassifierConfig()


def build_crf_only_model(slope: float = 1, offset: float = 0) -> LogisticModel:
    """Return the logistic model whose logit is `slope` * CRF logit + `offset`."""
    feature_count = PERSON_FEATURE_COUNT + CONTEXT_FEATURE_COUNT
    with_context, without_context = np.zeros(feature_count + 1), np.zeros(PERSON_FEATURE_COUNT + 1)
    for weights in (with_context, without_context):
        weights[[CRF_LOGIT_COLUMN, -1]] = slope, offset
    mean, spread = np.zeros(feature_count), np.ones(feature_count)
    return LogisticModel(mean, spread, with_context, without_context)


def parse_logistic_model(metadata: dict[str, str]) -> LogisticModel | None:
    """Return the logistic model in a classifier's ONNX `metadata`; None for an unknown format."""
    if metadata.get("blurguard_format") == "1":
        return build_crf_only_model(*json.loads(metadata["calibration"]))
    if metadata.get("blurguard_format") == MODEL_FORMAT:
        return LogisticModel.from_json(json.loads(metadata["weigher"]))
    return None


class Classifier:
    """The DNN-CRF and the logistic model of one ONNX file, given as a path or as its bytes."""

    def __init__(
        self, model: bytes | Path, config: ClassifierConfig = DEFAULT_CLASSIFIER_CONFIG
    ) -> None:
        self.crf = OnnxCrf(model)
        if not (logistic_model := parse_logistic_model(self.crf.metadata)):
            model_format = self.crf.metadata.get("blurguard_format")
            raise SetupError(
                f"{model!s:.200} is not a classifier that this BlurGuard knows: "
                f"its blurguard_format is {model_format!r}"
            )
        self.logistic_model = logistic_model
        self._config = config
        # No context features uncover a person whose CRF logit is below this.
        self._min_crf_logit = float(self.crf.metadata.get("least_field_odds", "-inf"))

    def predict_probabilities(
        self, scan: Scan, people: list[LinkedTracks], fixed_labels: Array | None = None
    ) -> Array:
        """Return the (N,) probabilities that the N `people` of `scan` are subjects.

        The (N,) `fixed_labels` clamp labels in the CRF: 1 subject, -1 passer-by, 0 free.
        """
        labels = np.zeros(len(people)) if fixed_labels is None else fixed_labels
        features = self.crf.compute_person_features(iter_feature_samples(scan, people), labels)
        context_rows = [average_context_features(tracks) for tracks in people]
        logits = compute_smoothed_logits(
            self.logistic_model, features, context_rows, people, scan.seconds_per_pts, self._config
        )
        is_rejected_by_crf = features[:, CRF_LOGIT_COLUMN] < self._min_crf_logit
        return sigmoid(
            clamp_logits(logits, people, scan, labels, is_rejected_by_crf, self._config.policy)
        )

    def is_out_of_distribution(self, tracks: LinkedTracks) -> bool:
        """Return whether the context features of `tracks` are far from the training data."""
        context_features = average_context_features(tracks)
        if context_features is None or not has_context_weights(self.logistic_model):
            return False
        mean_square = np.square(self.logistic_model.standardize_context(context_features)).mean()
        return bool(mean_square > self._config.max_context_mean_square)


def has_context_weights(model: LogisticModel) -> bool:
    """Return whether `model` was trained with context features."""
    return bool(model.with_scene[PERSON_FEATURE_COUNT:-1].any())


def compute_smoothed_logits(
    model: LogisticModel,
    features: Array,
    context_rows: ContextFeatureRows,
    people: Sequence[LinkedTracks],
    seconds_per_pts: float,
    config: ClassifierConfig = DEFAULT_CLASSIFIER_CONFIG,
) -> Array:
    """Return the (N,) logits of `model` for `people`, smoothed over people of similar context.

    `features` is (N, PERSON_FEATURE_COUNT). A person whose entry in `context_rows` is None takes
    no part in the smoothing.
    """
    logits = model.compute_logits(features, context_rows)
    contexts = {index: row for index, row in enumerate(context_rows) if row is not None}
    if not contexts or not has_context_weights(model):
        return logits
    unit_tokens = np.empty((len(contexts), TOKEN_COLUMNS.stop), np.float16)
    for row, context_features in enumerate(contexts.values()):
        tokens = model.standardize_context(context_features)[TOKEN_COLUMNS]
        unit_tokens[row] = tokens / np.linalg.norm(tokens)
    context_people, raw_logits = [people[index] for index in contexts], logits[list(contexts)]
    radius_pts = config.smoothing_radius_seconds / seconds_per_pts
    interval_index = TrackIntervalIndex(context_people, radius_pts)
    duration_weights = np.sqrt(
        [1 + np.ptp(get_pts_range(tracks)) * seconds_per_pts for tracks in context_people]
    )
    log_sizes = np.log([compute_median_face_size(tracks) for tracks in context_people])
    for row, person_index in enumerate(contexts):
        neighbors = np.array(interval_index.find_overlapping(context_people[row]))
        cosines = np.einsum("nd,d->n", unit_tokens[neighbors], unit_tokens[row], dtype=np.float32)
        size_terms = np.square((log_sizes[neighbors] - log_sizes[row]) / config.smoothing_log_size)
        distances = (1 - cosines) / config.smoothing_cosine_distance + size_terms
        affinities = np.where(neighbors == row, 1, config.smoothing_weight * np.exp(-distances))
        weights = affinities * duration_weights[neighbors]
        smoothed = np.average(raw_logits[neighbors], weights=weights)
        logits[person_index] = min(smoothed, raw_logits[row] + config.max_smoothing_gain_logit)
    return logits


def locate_classifier(model_directory: Path | None) -> Path:
    """Return the path of the classifier in `model_directory`, or else of the bundled one."""
    return locate_bundled_model(CLASSIFIER_FILE, model_directory)


def load_classifier(model_directory: Path | None) -> Classifier:
    """Return the cached classifier from `model_directory`, or else the bundled one."""
    path = locate_classifier(model_directory)
    return _load_cached_classifier(path, hash_file(path))


@cache
def _load_cached_classifier(path: Path, content_hash: str) -> Classifier:
    """`content_hash` is part of the cache key because a long-lived program may retrain the file."""
    logger.info("loading the classifier from %s", path)
    return Classifier(path)
