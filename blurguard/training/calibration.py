"""Refits the five logistic regressions of `models/calibration.json` from labelled clips.

Label files tell faces from false positives. An identity file says which faces within a clip are one
person. The features come from the functions that the stages call at run time.
"""

import json
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import combinations, permutations
from pathlib import Path
from typing import NamedTuple

import numpy as np

from blurguard.errors import SetupError, UsageError
from blurguard.features.dinov2 import Dinov2Encoder
from blurguard.recognition.gallery import (
    DEFAULT_GALLERY_CONFIG,
    AppearanceGallery,
    augment_crop,
    build_template,
    crop_person,
)
from blurguard.reid.similarity import Appearance, compute_similarity_features
from blurguard.runtime.model_store import CALIBRATION_FORMAT, Calibration, Coefficients
from blurguard.tracking.config import FinalizationConfig, ModelBundle, ScanConfig
from blurguard.tracking.finalization import (
    FACE_PROBABILITY_FEATURES,
    compute_track_probability_features,
)
from blurguard.tracking.scan import Scan, scan_video
from blurguard.tracking.tracks import FaceTrack
from blurguard.training.dataset import Label, LabeledClip
from blurguard.training.labels import (
    DEFAULT_LABELING_CONFIG,
    DecodedImage,
    FrameIdentities,
    list_label_files,
    load_clip,
    read_indexed_frames,
    read_people_file,
)
from blurguard.training.model_fitting import MIN_FEATURE_STD, fit_logistic_regression
from blurguard.utils.filesystem import write_atomically
from blurguard.utils.geometry import compute_box_scale, compute_iou

logger = logging.getLogger(__name__)

# The face probability decides which tracks a scan drops, so its fit needs the dropped ones too.
UNFILTERED_SCAN_CONFIG = ScanConfig(
    finalization=FinalizationConfig(min_face_probability=0, min_flicker_face_probability=0)
)


@dataclass(frozen=True)
class CalibrationConfig:
    prior_variance: float = 25  # per standardized feature; keeps a fit to separable data finite
    min_match_iou: float = DEFAULT_LABELING_CONFIG.min_match_iou  # of a track with a named face
    min_token_logit: float = DEFAULT_GALLERY_CONFIG.min_token_logit  # tokens are unused below it


DEFAULT_CALIBRATION_CONFIG = CalibrationConfig()


class Sample(NamedTuple):
    features: Mapping[str, float]  # by coefficient name
    is_positive: bool  # a face, or a pair that shows one person
    logit_offset: float = 0  # a term of the logit that is not fitted


@dataclass(frozen=True)
class CalibrationSamples:
    faces: list[Sample] = field(default_factory=list)
    track_pairs: list[Sample] = field(default_factory=list)
    # Each has color and token features. The offset is the negative grayscale penalty.
    reference_pairs: list[Sample] = field(default_factory=list)


def collect_samples(
    inputs: Sequence[Path],
    people_file: Path,
    models: ModelBundle,
    config: CalibrationConfig = DEFAULT_CALIBRATION_CONFIG,
) -> CalibrationSamples:
    """Return the samples of the label files in `inputs`, whose videos are scanned with `models`.

    Only the videos that the identity file `people_file` lists contribute pairs.
    """
    if models.context_encoder is None:
        raise SetupError("calibration needs DINOv2, which is missing: run `blurguard doctor`")
    identity_frames = read_people_file(people_file)
    scanner = partial(scan_video, config=UNFILTERED_SCAN_CONFIG)
    samples = CalibrationSamples()
    for label_path in list_label_files(inputs):
        clip = load_clip(label_path, models, scanner=scanner)
        samples.faces.extend(_iter_face_samples(clip))
        if frames := identity_frames.get(clip.name):
            decoded = read_indexed_frames(clip.path, {labels.frame for labels in frames})
            samples.track_pairs.extend(_iter_track_pairs(clip.scan, frames, decoded, config))
            samples.reference_pairs.extend(
                _iter_reference_pairs(frames, decoded, models.context_encoder)
            )
    return samples


def fit_calibration(
    samples: CalibrationSamples, config: CalibrationConfig = DEFAULT_CALIBRATION_CONFIG
) -> Calibration:
    """Return all five fits to `samples`. Raise `UsageError` if one of them is undetermined."""
    fit = partial(_fit_coefficients, prior_variance=config.prior_variance)
    face_probability = fit("face_probability", samples.faces, FACE_PROBABILITY_FEATURES)
    track_similarity = fit(
        "track_similarity",
        [pair for pair in samples.track_pairs if "token_similarity" in pair.features],
        ("color_similarity", "token_similarity", "across_cut"),
    )
    # The color-only fit shares the weight of a cut.
    color_only_pairs = [
        pair._replace(logit_offset=track_similarity["across_cut"] * pair.features["across_cut"])
        for pair in samples.track_pairs
    ]
    color_only = fit("track_similarity_color_only", color_only_pairs, ("color_similarity",))
    reference_match = fit(
        "reference_match", samples.reference_pairs, ("log_color_distance", "blob_score")
    )
    # The token term is added to the color logit, where that is high enough.
    token_pairs = [
        pair._replace(logit_offset=color_logit)
        for pair in samples.reference_pairs
        if (color_logit := _compute_logit(reference_match, pair)) >= config.min_token_logit
    ]
    reference_match_tokens = fit(
        "reference_match_tokens", token_pairs, ("head_token_similarity", "chest_token_similarity")
    )
    return Calibration(
        face_probability, track_similarity, color_only, reference_match, reference_match_tokens
    )


def write_calibration(calibration: Calibration, path: Path) -> None:
    """Write `calibration` to `path` in the format of `models/calibration.json`."""
    fits = {
        fit_name: {name: round(value, 3) for name, value in coefficients.items()}
        for fit_name, coefficients in vars(calibration).items()
    }
    document = {"format": CALIBRATION_FORMAT, "fits": fits}
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(json.dumps(document, indent=2) + "\n")


def _fit_coefficients(
    fit_name: str, samples: Sequence[Sample], feature_names: Sequence[str], prior_variance: float
) -> Coefficients:
    labels = np.array([sample.is_positive for sample in samples], int)
    positive_count = int(labels.sum())
    if positive_count in (0, len(samples)):
        raise UsageError(
            f"cannot fit {fit_name}: it needs both classes, "
            f"and {positive_count} of {len(samples)} samples are positive"
        )
    features = np.array([[sample.features[name] for name in feature_names] for sample in samples])
    mean, std = features.mean(axis=0), features.std(axis=0)
    if std.min() < MIN_FEATURE_STD:
        raise UsageError(
            f"cannot fit {fit_name}: {feature_names[std.argmin()]} is the same "
            f"in all {len(samples)} samples"
        )
    standardized_weights = fit_logistic_regression(
        (features - mean) / std,
        labels,
        sample_weights=np.ones(len(samples)),
        prior_mean=np.zeros(len(feature_names) + 1),
        prior_variance=prior_variance,
        logit_offsets=np.array([sample.logit_offset for sample in samples]),
    )
    weights = standardized_weights[:-1] / std
    bias = float(standardized_weights[-1] - weights @ mean)
    logger.info("fitted %s to %d samples, %d positive", fit_name, len(samples), positive_count)
    return {"bias": bias, **dict(zip(feature_names, weights.tolist(), strict=True))}


def _compute_logit(coefficients: Coefficients, sample: Sample) -> float:
    values = {**sample.features, "bias": 1}
    return sample.logit_offset + sum(weight * values[name] for name, weight in coefficients.items())


def _iter_face_samples(clip: LabeledClip) -> Iterator[Sample]:
    for track, label in zip(clip.scan.tracks, clip.track_labels, strict=True):
        # A part that was split off a track may hold no detection, and so has no mean score.
        if label != Label.UNKNOWN and track.scores.any():
            values = compute_track_probability_features(track).tolist()
            yield Sample(dict(zip(FACE_PROBABILITY_FEATURES, values, strict=True)), bool(label))


def _iter_track_pairs(
    scan: Scan,
    frames: Sequence[FrameIdentities],
    decoded: Mapping[int, DecodedImage],
    config: CalibrationConfig,
) -> Iterator[Sample]:
    """Yield a sample for each pair of tracks that both match exactly one named person."""
    appearances = []
    for track in scan.tracks:
        names = set(_iter_matching_names(track, scan, frames, decoded, config.min_match_iou))
        if len(names) == 1:
            appearances.append((names.pop(), Appearance.from_tracks([track], scan)))
    for (first_name, first), (second_name, second) in combinations(appearances, 2):
        yield Sample(compute_similarity_features(first, second), first_name == second_name)


def _iter_matching_names(
    track: FaceTrack,
    scan: Scan,
    frames: Iterable[FrameIdentities],
    decoded: Mapping[int, DecodedImage],
    min_iou: float,
) -> Iterator[str]:
    for labels in frames:
        pts, image = decoded[labels.frame]
        if labels.faces and track.pts[0] <= pts <= track.pts[-1]:
            to_source_scale = compute_box_scale(scan.size, (image.shape[1], image.shape[0]))
            box = track.interpolate_boxes(pts) * to_source_scale
            ious = compute_iou(box, np.array(list(labels.faces.values())))
            if ious.max() > min_iou:
                yield list(labels.faces)[ious.argmax()]


class _NamedFace(NamedTuple):
    name: str
    frame_index: int
    reference: AppearanceGallery  # as enrolled from a photo
    probe: AppearanceGallery  # as observed in a video


def _iter_reference_pairs(
    frames: Sequence[FrameIdentities],
    decoded: Mapping[int, DecodedImage],
    context_encoder: Dinov2Encoder,
) -> Iterator[Sample]:
    """Yield a sample for each named face as the reference and each one in another frame."""
    faces = []
    for labels in frames:
        for name, corners in labels.faces.items():
            crop = crop_person(decoded[labels.frame].image, np.array(corners), with_face=False)
            template = build_template(crop, use_tokens=True)
            augmented = map(build_template, augment_crop(crop))
            reference = AppearanceGallery([template, *augmented], context_encoder)
            probe = AppearanceGallery([template], context_encoder)
            faces.append(_NamedFace(name, labels.frame, reference, probe))
    for enrolled, observed in permutations(faces, 2):
        if enrolled.frame_index != observed.frame_index:
            reference, probe = enrolled.reference, observed.probe
            color_features = reference.compute_color_features(probe)
            features = {name: values.item() for name, values in color_features.items()}
            features |= reference.compute_token_features(probe) or {}
            penalty = reference.compute_grayscale_penalty(probe)
            yield Sample(features, enrolled.name == observed.name, -penalty)
