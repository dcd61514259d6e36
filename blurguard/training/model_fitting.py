"""Fits the two `LogisticModel`s: the classifier's output layer and the false-positive filter.

Both are logistic regressions with a Gaussian prior, centered on zero or on earlier weights.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from scipy.optimize import brentq, minimize

from blurguard.classification.classifier import build_crf_only_model, compute_smoothed_logits
from blurguard.classification.crf import (
    CRF_LOGIT_COLUMN,
    PERSON_FEATURE_COUNT,
    PHOTO_LOGIT_COLUMN,
    OnnxCrf,
)
from blurguard.classification.features import FeatureSample, iter_feature_samples
from blurguard.features.dinov2 import CONTEXT_FEATURE_COUNT, TOKEN_COLUMNS
from blurguard.reid.similarity import average_context_features
from blurguard.tracking.false_positives import compute_filter_features, get_context_tokens
from blurguard.training.dataset import Label, LabeledClip, split_folds
from blurguard.utils.geometry import Array, as_float32
from blurguard.utils.logistic import ContextFeatureRows, LogisticModel, sigmoid

logger = logging.getLogger(__name__)


MIN_FEATURE_STD = 1e-4  # a column that varies less is constant


@dataclass(frozen=True)
class LogisticDataset:
    """N samples for fitting a `LogisticModel`."""

    features: Array  # (N, F)
    context_features: ContextFeatureRows
    labels: Array  # (N,) of 0 or 1
    weights: Array  # (N,)

    @classmethod
    def concatenate(cls, datasets: "Sequence[LogisticDataset]") -> Self:
        """Return the samples of all `datasets`, in order."""
        return cls(
            np.concatenate([dataset.features for dataset in datasets]),
            [row for dataset in datasets for row in dataset.context_features],
            np.concatenate([dataset.labels for dataset in datasets]),
            np.concatenate([dataset.weights for dataset in datasets]),
        )

    def select_context_rows(self) -> tuple[Array, Array]:
        """Return the indexes of the samples that have context features, and their F + C columns."""
        indexes = np.flatnonzero([row is not None for row in self.context_features])
        rows = [np.append(self.features[index], self.context_features[index]) for index in indexes]
        return indexes, as_float32(rows)


def initialize_model(dataset: LogisticDataset, context_width: int, gains: Array) -> LogisticModel:
    """Return a model with zero weights that standardizes `dataset` and `context_width` columns.

    The (F,) `gains` scale the standardized features, so a higher gain means weaker regularization.
    """
    _, rows = dataset.select_context_rows()
    width = dataset.features.shape[1]
    context = rows[:, width:] if len(rows) else np.zeros((1, context_width))
    mean = np.append(dataset.features.mean(axis=0), context.mean(axis=0))
    std = np.append(dataset.features.std(axis=0) / gains, context.std(axis=0))
    std[std < MIN_FEATURE_STD] = 1
    return LogisticModel(mean, std, np.zeros(width + context_width + 1), np.zeros(width + 1))


def fit_model(
    dataset: LogisticDataset, prior: LogisticModel, prior_variance: float
) -> LogisticModel:
    """Return `prior` refitted to `dataset`, with `prior_variance` on the change of each weight."""
    weights_without_context = fit_logistic_regression(
        prior.standardize(dataset.features),
        dataset.labels,
        dataset.weights,
        prior.without_scene,
        prior_variance,
    )
    indexes, rows = dataset.select_context_rows()
    if len(indexes):
        weights_with_context = fit_logistic_regression(
            prior.standardize(rows),
            dataset.labels[indexes],
            dataset.weights[indexes],
            prior.with_scene,
            prior_variance,
        )
    else:
        weights_with_context = prior.with_scene.copy()
        if not weights_with_context.any():  # never fitted: ignore the context features
            weights_with_context[: len(weights_without_context) - 1] = weights_without_context[:-1]
            weights_with_context[-1] = weights_without_context[-1]
    return replace(prior, with_scene=weights_with_context, without_scene=weights_without_context)


def fit_logistic_regression(
    features: Array,
    labels: Array,
    sample_weights: Array,
    prior_mean: Array,
    prior_variance: float,
    logit_offsets: Array | float = 0,
    max_iterations: int = 120,
) -> Array:
    """Return the F maximum a posteriori weights for the (N, F) `features`, followed by the bias.

    `labels` (0 or 1), `sample_weights` and the fixed `logit_offsets` are (N,). The prior is
    Gaussian, with the (F + 1,) `prior_mean` and `prior_variance`.
    """
    # With a zero prior mean, the bias has a prior variance of at least 1.
    bias_scale = 1 if prior_mean.any() else 1 / min(prior_variance, 1) ** 0.5
    design_matrix = as_float32(np.column_stack([features, np.full(len(features), bias_scale)]))
    prior_logits = features @ prior_mean[:-1] + prior_mean[-1] + logit_offsets

    def compute_loss_and_gradient(delta: Array) -> tuple[float, Array]:
        logits = prior_logits + design_matrix @ as_float32(delta)
        loss = sample_weights @ (np.logaddexp(0, logits) - labels * logits)
        gradient = as_float32(sample_weights * (sigmoid(logits) - labels)) @ design_matrix
        return loss + delta @ delta / prior_variance / 2, gradient + delta / prior_variance

    delta = minimize(
        compute_loss_and_gradient,
        np.zeros(len(prior_mean)),
        jac=True,
        method="L-BFGS-B",
        options={"maxiter": max_iterations},
    ).x
    delta[-1] *= bias_scale
    return np.asarray(prior_mean + delta)


@dataclass(frozen=True)
class FittingConfig:
    """Regularization and threshold selection. A higher gain regularizes a feature less."""

    prior_variance: float = 0.0025
    adaptation_prior_variance: float = 0.03  # around existing weights, for one user's clips
    feature_gain: int = 2
    crf_logit_gain: int = 12
    photo_logit_gain: int = 6
    min_crf_logit: float = -3.0  # below this, a person is hidden whatever their context features

    exposure_cost: float = 2.5  # of exposing a passer-by, relative to hiding a subject
    # Exposures are counted through a sigmoid of this width, so no one person sets a threshold.
    exposure_softness_logits: float = 0.5
    threshold_fold_count: int = 5
    min_platt_slope: float = 0.1
    min_threshold_passerby_faces: int = 100  # with fewer, no threshold is estimated

    filter_prior_variance: float = 0.003
    filter_feature_gain: int = 5
    min_filter_false_positives: int = 200  # with fewer, the bundled filter is more accurate


DEFAULT_FITTING_CONFIG = FittingConfig()


@dataclass(frozen=True)
class ClipFeatures:
    """A labelled clip, with the output layer's inputs for each person."""

    clip: LabeledClip
    person_features: Array  # (people, PERSON_FEATURE_COUNT)

    @classmethod
    def from_crf(
        cls, crf: OnnxCrf, clip: LabeledClip, samples: Sequence[FeatureSample] | None = None
    ) -> Self:
        """Return the result of running `crf` on `samples`, which default to those of `clip`."""
        inputs = iter_feature_samples(clip.scan, clip.people) if samples is None else samples
        return cls(clip, crf.compute_person_features(inputs, np.zeros(len(clip.people))))

    @cached_property
    def context_features(self) -> ContextFeatureRows:
        return [average_context_features(tracks) for tracks in self.clip.people]

    def compute_logits(self, model: LogisticModel, use_context: bool = True) -> Array:
        """Return each person's subject logit from `model`; with DINOv2 only if `use_context`."""
        people = self.clip.people
        context = self.context_features if use_context else [None] * len(people)
        return compute_smoothed_logits(
            model, self.person_features, context, people, self.clip.scan.seconds_per_pts
        )

    def compute_targets(self) -> tuple[Array, Array]:
        """Return each person's binary label and sample weight, which is 0 for an unknown label.

        A class's total weight is the square root of its face count, so crowds do not dominate.
        """
        labels = np.maximum(self.clip.labels, 0)
        face_counts = self.clip.face_counts.sum(axis=1) * (self.clip.labels != Label.UNKNOWN)
        class_face_counts = np.maximum(np.bincount(labels, face_counts, 2), 1)
        return labels, face_counts / np.sqrt(class_face_counts)[labels]

    def to_dataset(self) -> LogisticDataset:
        """Return one sample for each person with a nonzero weight."""
        labels, weights = self.compute_targets()
        indexes = np.flatnonzero(weights)
        context = [self.context_features[index] for index in indexes]
        return LogisticDataset(
            self.person_features[indexes], context, labels[indexes], weights[indexes]
        )


def adapt_classifier(
    prior: LogisticModel,
    clips: Sequence[ClipFeatures],
    config: FittingConfig = DEFAULT_FITTING_CONFIG,
) -> LogisticModel:
    """Return the output layer `prior`, changed only as far as the labels of `clips` require."""
    dataset = LogisticDataset.concatenate([features.to_dataset() for features in clips])
    return fit_model(dataset, prior, config.adaptation_prior_variance)


def fit_classifier(
    clips: Sequence[ClipFeatures], config: FittingConfig = DEFAULT_FITTING_CONFIG
) -> LogisticModel:
    """Return an output layer fitted to `clips`, with its decision thresholds moved to logit 0.

    The thresholds come from cross-validation. With context features, the threshold is where a
    subject is `exposure_cost` times as likely as a passer-by; a fixed exposure rate would depend on
    two or three people. Without them, it is where the number of exposed faces is the same.
    """
    passerby_face_count = sum(
        features.clip.face_counts[:, Label.PASSERBY].sum()
        for features in clips
        if _is_validation_clip(features.clip)
    )
    folds = split_folds([features.clip for features in clips], config.threshold_fold_count)
    if passerby_face_count < config.min_threshold_passerby_faces or len(folds) < 2:
        logger.info(
            "using the CRF-only prior: too few passer-by faces (%d) or folds (%d) for thresholds",
            passerby_face_count,
            len(folds),
        )
        crf_only_model = build_crf_only_model()
        return adapt_classifier(crf_only_model, clips, config) if clips else crf_only_model
    threshold, threshold_without_context = _estimate_thresholds(clips, folds, config)
    model = _fit_output_layer(clips, config)
    model.with_scene[-1] -= threshold
    model.without_scene[-1] -= threshold_without_context
    return model


def _is_validation_clip(clip: LabeledClip) -> bool:
    return not clip.augmented and clip.scan.frame_count > 1


def _fit_output_layer(clips: Sequence[ClipFeatures], config: FittingConfig) -> LogisticModel:
    dataset = LogisticDataset.concatenate([features.to_dataset() for features in clips])
    dataset = replace(dataset, weights=dataset.weights / dataset.weights.mean())
    gains = np.full(PERSON_FEATURE_COUNT, config.feature_gain)
    gains[CRF_LOGIT_COLUMN] = config.crf_logit_gain
    gains[PHOTO_LOGIT_COLUMN] = config.photo_logit_gain
    prior = initialize_model(dataset, CONTEXT_FEATURE_COUNT, gains)
    return fit_model(dataset, prior, config.prior_variance)


def _estimate_thresholds(
    clips: Sequence[ClipFeatures], folds: list[tuple[list[int], list[int]]], config: FittingConfig
) -> tuple[float, float]:
    """Return the non-negative logit thresholds with and without context features."""
    held_out_rows = []
    for train_indexes, held_out_indexes in folds:
        model = _fit_output_layer([clips[index] for index in train_indexes], config)
        for features in (clips[index] for index in held_out_indexes):
            if _is_validation_clip(features.clip):
                can_be_kept = features.person_features[:, CRF_LOGIT_COLUMN] >= config.min_crf_logit
                columns = [
                    features.compute_logits(model),
                    features.compute_logits(model, use_context=False),
                    features.clip.face_counts[:, Label.PASSERBY] * can_be_kept,
                    *features.compute_targets(),
                ]
                held_out_rows.append(np.column_stack(columns))
    logits, logits_without_context, faces_at_risk, labels, weights = np.concatenate(held_out_rows).T

    def count_exposed_faces(person_logits: Array, logit_threshold: float) -> float:
        margins = (person_logits - logit_threshold) / config.exposure_softness_logits
        return float(sigmoid(margins) @ faces_at_risk)

    # Platt scaling turns the held-out logits into calibrated log-odds.
    slope, bias = fit_logistic_regression(
        logits[:, None], labels, weights, np.zeros(2), prior_variance=1
    )
    slope = max(slope, config.min_platt_slope)
    threshold = max(float((np.log(config.exposure_cost) - bias) / slope), 0)
    exposed_count = count_exposed_faces(logits, threshold)
    threshold_without_context = brentq(
        lambda value: count_exposed_faces(logits_without_context, value) - exposed_count, -100, 100
    )
    return threshold, max(threshold_without_context, 0)


def fit_false_positive_filter(
    clips: Sequence[LabeledClip], config: FittingConfig = DEFAULT_FITTING_CONFIG
) -> LogisticModel:
    """Return a model of whether a track is a human face, fitted to the tracks of `clips`."""
    labeled_clips = [clip for clip in clips if (clip.track_labels != Label.UNKNOWN).any()]
    dataset = LogisticDataset.concatenate(list(map(_build_filter_dataset, labeled_clips)))
    gains = np.full(dataset.features.shape[1], config.filter_feature_gain)
    prior = initialize_model(dataset, TOKEN_COLUMNS.stop, gains)
    return fit_model(dataset, prior, config.filter_prior_variance)


def _build_filter_dataset(clip: LabeledClip) -> LogisticDataset:
    indexes = np.flatnonzero(clip.track_labels != Label.UNKNOWN)
    return LogisticDataset(
        compute_filter_features(clip.scan)[indexes],
        [get_context_tokens(clip.scan.tracks[index]) for index in indexes],
        clip.track_labels[indexes],
        np.ones(len(indexes)),
    )
