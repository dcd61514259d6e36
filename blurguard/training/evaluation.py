"""The thesis's comparison of classifiers and a feature ablation, cross-validated by clip.

Every labelled face that a track covers is scored once.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from blurguard.classification.crf import OnnxCrf, pad_and_stack
from blurguard.classification.features import (
    APPEARANCE_COLUMNS,
    MOTION_COLUMNS,
    FeatureSample,
    iter_feature_samples,
)
from blurguard.errors import UsageError
from blurguard.features import embedding
from blurguard.pipeline.models import load_model_bundle
from blurguard.settings import Settings
from blurguard.training import baselines
from blurguard.training.dataset import Label, LabeledClip, TrainingExample, split_folds
from blurguard.training.dnn_crf import (
    CORE_SIZE,
    Ensemble,
    ExamplePool,
    Head,
    OptimizerConfig,
    TrainingPreset,
    simulate_examples,
    train_ensemble,
    train_network,
)
from blurguard.training.labels import load_clips
from blurguard.training.model_fitting import ClipFeatures, fit_classifier
from blurguard.training.trainer import MessageCallback
from blurguard.utils.geometry import Array
from blurguard.utils.logistic import LogisticModel, sigmoid

# Numbered as in the thesis; methods 1 and 2 use an SVM.
METHOD_NAMES: dict[Head, str] = {
    "softmax": "3 network, softmax",
    "unary": "4 CRF, unary only",
    "crf": "5 DNN-CRF",
}

ExamplesByClip = list[list[TrainingExample]]
SampleLogits = list[list[Array]]  # by clip and feature sample: one logit per face
PersonLogits = list[Array]  # by clip: one logit per person


@dataclass(frozen=True)
class EvaluationConfig:
    fold_count: int = 6
    # For the networks that are trained on the labelled clips instead of simulated scenes.
    max_clip_training_steps: int = 400
    clip_learning_rate: float = 2e-3


DEFAULT_EVALUATION_CONFIG = EvaluationConfig()


class SampledClip(NamedTuple):
    clip: LabeledClip
    samples: list[FeatureSample]


@dataclass(frozen=True)
class MethodScore:
    """One row of `evaluate --json`, whose keys are these field names.

    Subjects are the positive class, so a false positive is an exposed passer-by.
    """

    method: str
    features: str
    recall: float
    precision: float
    false_positive_rate: float
    accuracy: float
    balanced_accuracy: float
    f1: float
    calibration_error: float | None = None


def evaluate_methods(
    inputs: Sequence[Path],
    settings: Settings,
    preset: TrainingPreset,
    ablate: bool,
    on_message: MessageCallback,
    config: EvaluationConfig = DEFAULT_EVALUATION_CONFIG,
) -> Iterator[MethodScore]:
    """Yield each method's score on the label files and plans in `inputs`, training with `preset`.

    With `ablate`, yield the DNN-CRF's score without each feature group instead.
    """
    embedder = None if ablate else embedding.load_face_embedder(settings.models)
    if not embedder and not ablate:
        on_message("the face-embedding variants are left out, as SFace is missing")
    on_message("tracking the faces in the labelled footage")
    models = load_model_bundle(settings, baselines.AppearanceObserver(embedder))
    clips = [
        SampledClip(clip, list(iter_feature_samples(clip.scan, clip.people)))
        for clip in load_clips(inputs, models)
        if clip.people
    ]
    subject_clip_count = sum(Label.SUBJECT in clip.labels for clip, _ in clips)
    passerby_clip_count = sum(Label.PASSERBY in clip.labels for clip, _ in clips)
    if min(subject_clip_count, passerby_clip_count) < 2:
        raise UsageError(
            "cross-validation needs two clips with subjects and two with passers-by; "
            f"the inputs have {subject_clip_count} and {passerby_clip_count}"
        )
    scenes = simulate_examples(preset.scene_count)
    if ablate:
        scores = _run_ablation(clips, scenes, preset, config)
    else:
        scores = _compare_methods(clips, scenes, preset, bool(embedder), config)
    for score in scores:
        accuracy = score.balanced_accuracy
        on_message(f"{score.method} ({score.features}): {accuracy:.1%} balanced accuracy")
        yield score


def _compare_methods(
    clips: Sequence[SampledClip],
    scenes: ExamplesByClip,
    preset: TrainingPreset,
    has_embeddings: bool,
    config: EvaluationConfig,
) -> Iterator[MethodScore]:
    for method, size_fraction in (("keep the largest", 1), ("keep within 0.7 of it", 0.7)):
        size_logits = [
            [baselines.classify_by_size(clip, sample, size_fraction) for sample in samples]
            for clip, samples in clips
        ]
        yield _score_sample_logits(method, "size", clips, size_logits)
    optimizer = OptimizerConfig(
        steps=min(config.max_clip_training_steps, preset.optimizer.steps),
        learning_rate=config.clip_learning_rate,
    )
    appearance_features: list[baselines.AppearanceFeature] = ["histogram"]
    if has_embeddings:
        appearance_features.append("embedding")
    for feature in appearance_features:
        thesis_clips = [
            SampledClip(clip, baselines.compute_thesis_samples(clip, samples, feature))
            for clip, samples in clips
        ]
        yield from _score_thesis_methods(f"thesis, {feature}", thesis_clips, optimizer, config)
    yield from _score_thesis_methods("ours", clips, optimizer, config)
    for head, method in METHOD_NAMES.items():
        head_preset = replace(preset, optimizer=replace(preset.optimizer, head=head))
        network = train_ensemble(scenes, head_preset)
        logits, logits_without_context = _cross_validate_output_layer(network, clips, config)
        yield _score_person_logits(method, "ours, as shipped", clips, logits)
    yield _score_person_logits(
        method, "ours, without the scene model", clips, logits_without_context
    )


def _score_thesis_methods(
    features: str,
    clips: Sequence[SampledClip],
    optimizer: OptimizerConfig,
    config: EvaluationConfig,
) -> Iterator[MethodScore]:
    """Yield the scores of the thesis's five methods, each trained on the other folds' clips."""

    def fit_svm(examples_by_clip: ExamplesByClip) -> baselines.Predictor:
        return baselines.fit_svm([example for examples in examples_by_clip for example in examples])

    svm_logits = _cross_validate(clips, fit_svm, config)
    crf_logits = [
        baselines.apply_nakashima_crf(clip, samples, logits)
        for (clip, samples), logits in zip(clips, svm_logits, strict=True)
    ]
    yield _score_sample_logits("1 SVM, then CRF", features, clips, crf_logits)
    yield _score_sample_logits("2 SVM", features, clips, svm_logits)
    for head, method in METHOD_NAMES.items():
        fit = partial(_fit_network, optimizer=replace(optimizer, head=head))
        yield _score_sample_logits(method, features, clips, _cross_validate(clips, fit, config))


def _run_ablation(
    clips: Sequence[SampledClip],
    scenes: ExamplesByClip,
    preset: TrainingPreset,
    config: EvaluationConfig,
) -> Iterator[MethodScore]:
    """Yield the score of one network trained and tested with each feature group set to zero."""
    preset, method = replace(preset, ensemble_size=1), METHOD_NAMES["crf"]
    for group in ("nothing", *MOTION_COLUMNS, *APPEARANCE_COLUMNS):
        ablated_clips = [
            SampledClip(clip, [_clear_features(sample, group) for sample in samples])
            for clip, samples in clips
        ]
        ablated_scenes = [
            [replace(example, sample=_clear_features(example.sample, group)) for example in scene]
            for scene in scenes
        ]
        network = train_ensemble(ablated_scenes, preset)
        logits, logits_without_context = _cross_validate_output_layer(
            network, ablated_clips, config
        )
        yield _score_person_logits(method, f"without {group}", clips, logits)
        if group == "nothing":
            yield _score_person_logits(
                method, "without the scene model", clips, logits_without_context
            )


def _clear_features(sample: FeatureSample, group: str) -> FeatureSample:
    motion, appearance = sample.motion.copy(), sample.appearance.copy()
    motion[:, MOTION_COLUMNS.get(group, slice(0))] = 0
    appearance[:, APPEARANCE_COLUMNS.get(group, slice(0))] = 0
    return replace(sample, motion=motion, appearance=appearance)


def _fit_network(examples: ExamplesByClip, optimizer: OptimizerConfig) -> baselines.Predictor:
    ensemble = Ensemble([train_network(ExamplePool.from_clips(examples), optimizer, seed=0)])

    @torch.no_grad()
    def predict(sample: FeatureSample) -> Array:
        face_count = len(sample.person_indexes)
        inputs = sample.motion, sample.appearance, np.ones(face_count), np.zeros(face_count)
        padded = (pad_and_stack([array], max(face_count, CORE_SIZE)) for array in inputs)
        probabilities = ensemble(*map(torch.from_numpy, padded))
        return torch.logit(probabilities[0, :face_count], 1e-6).numpy()

    return predict


def _cross_validate(
    clips: Sequence[SampledClip],
    fit: Callable[[ExamplesByClip], baselines.Predictor],
    config: EvaluationConfig,
) -> SampleLogits:
    examples = [
        [TrainingExample(sample, clip.labels[sample.person_indexes]) for sample in samples]
        for clip, samples in clips
    ]
    logits: SampleLogits = [[] for _ in clips]
    for train_indexes, held_out_indexes in split_folds(
        [clip for clip, _ in clips], config.fold_count
    ):
        predict = fit([examples[index] for index in train_indexes])
        for index in held_out_indexes:
            logits[index] = [predict(sample) for sample in clips[index].samples]
    return logits


def _cross_validate_output_layer(
    network: bytes, clips: Sequence[SampledClip], config: EvaluationConfig
) -> tuple[PersonLogits, PersonLogits]:
    """Return logits with and without context features, from the other folds' output layer."""
    crf = OnnxCrf(network)
    features = [ClipFeatures.from_crf(crf, clip, samples) for clip, samples in clips]
    models: dict[int, LogisticModel] = {}
    for train_indexes, held_out_indexes in split_folds(
        [clip for clip, _ in clips], config.fold_count
    ):
        model = fit_classifier([features[index] for index in train_indexes])
        models |= dict.fromkeys(held_out_indexes, model)
    logits, logits_without_context = (
        [features[index].compute_logits(models[index], use_context) for index in range(len(clips))]
        for use_context in (True, False)
    )
    return logits, logits_without_context


def _score_sample_logits(
    method: str, features: str, clips: Sequence[SampledClip], logits: SampleLogits
) -> MethodScore:
    subject_fractions = []
    for (_, samples), clip_logits in zip(clips, logits, strict=True):
        person_indexes = np.concatenate([sample.person_indexes for sample in samples])
        subject_counts = np.bincount(person_indexes, np.concatenate(clip_logits) > 0)
        subject_fractions.append(subject_counts / np.bincount(person_indexes))
    return _compute_metrics(method, features, clips, np.concatenate(subject_fractions))


def _score_person_logits(
    method: str, features: str, clips: Sequence[SampledClip], logits: PersonLogits
) -> MethodScore:
    all_logits = np.concatenate(logits)
    labels = np.concatenate([clip.labels for clip, _ in clips])
    score = _compute_metrics(method, features, clips, all_logits > 0)
    return replace(score, calibration_error=_compute_calibration_error(sigmoid(all_logits), labels))


def _compute_metrics(
    method: str, features: str, clips: Sequence[SampledClip], subject_fractions: Array
) -> MethodScore:
    """`subject_fractions` holds the fraction of each person's samples classified as subject."""
    face_counts = np.concatenate([clip.face_counts for clip, _ in clips])
    false_positives, true_positives = subject_fractions @ face_counts
    negatives, positives = np.maximum(face_counts.sum(axis=0), 1)
    recall = true_positives / positives
    precision = true_positives / max(true_positives + false_positives, 1)
    false_positive_rate = false_positives / negatives
    accuracy = (true_positives + negatives - false_positives) / (negatives + positives)
    balanced_accuracy = (recall + 1 - false_positive_rate) / 2
    f1 = 2 * true_positives / (positives + true_positives + false_positives)
    metrics = recall, precision, false_positive_rate, accuracy, balanced_accuracy, f1
    return MethodScore(method, features, *(round(float(metric), 4) for metric in metrics))


def _compute_calibration_error(probabilities: Array, labels: Array) -> float:
    """Return the expected calibration error over the labelled people, in ten bins."""
    is_labeled = labels != Label.UNKNOWN
    probabilities, labels = probabilities[is_labeled], labels[is_labeled]
    bin_errors = np.bincount((probabilities * 10).astype(int), probabilities - labels)
    return round(float(np.abs(bin_errors).sum() / len(labels)), 4)
