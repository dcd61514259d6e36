"""The `train` command: from labelled media to a model directory."""

import json
import logging
import math
from collections.abc import Callable, Sequence
from pathlib import Path

import onnx

from blurguard.classification.classifier import (
    CLASSIFIER_FILE,
    MODEL_FORMAT,
    Classifier,
    locate_classifier,
)
from blurguard.classification.crf import OnnxCrf
from blurguard.errors import UsageError
from blurguard.pipeline.models import load_model_bundle
from blurguard.settings import Settings
from blurguard.tracking.false_positives import FACE_FILTER_FILE
from blurguard.training.augmentation import extract_excerpts
from blurguard.training.dataset import LabeledClip
from blurguard.training.labels import load_clips
from blurguard.training.model_fitting import (
    DEFAULT_FITTING_CONFIG,
    ClipFeatures,
    FittingConfig,
    adapt_classifier,
    fit_classifier,
    fit_false_positive_filter,
)
from blurguard.utils.filesystem import write_atomically
from blurguard.utils.logistic import LogisticModel

logger = logging.getLogger(__name__)

MessageCallback = Callable[[str], None]  # receives a line of progress for the user


def train_models(
    inputs: Sequence[Path],
    output_directory: Path,
    settings: Settings,
    from_scratch: bool = False,
    quick: bool = False,
    on_message: MessageCallback = lambda message: None,
    config: FittingConfig = DEFAULT_FITTING_CONFIG,
) -> None:
    """Fit the classifier to the label files and plans in `inputs`; save it in `output_directory`.

    By default only the bundled classifier's output layer is adapted. `from_scratch` also trains
    the DNN-CRF, which needs torch; `quick` shortens that run and skips the augmented scans.
    """
    if not inputs and not from_scratch:
        raise UsageError("name some corrected plans or label files, or pass --from-scratch")
    if from_scratch:  # before the scans, so that a missing torch is reported at once
        from blurguard.training import dnn_crf

    on_message("tracking the faces in the labelled footage")
    clips = load_clips(inputs, load_model_bundle(settings)) if inputs else []
    if not from_scratch:
        _adapt_and_save(clips, output_directory, config)
        return
    if clips and not quick:
        on_message("tracking them again in mirrored, smaller and recolored copies")
        clips += load_clips(inputs, load_model_bundle(settings), augmented=True)
    preset = dnn_crf.QUICK_PRESET if quick else dnn_crf.FULL_PRESET
    on_message(f"training on {preset.scene_count} simulated scenes")
    scenes = dnn_crf.simulate_examples(preset.scene_count)
    fit_and_save(dnn_crf.train_ensemble(scenes, preset), clips, output_directory, config)


def fit_and_save(
    network: bytes,
    clips: Sequence[LabeledClip],
    output_directory: Path,
    config: FittingConfig = DEFAULT_FITTING_CONFIG,
) -> None:
    """Save the ONNX `network` in `output_directory`, with an output layer fitted to `clips`.

    A false-positive filter is saved too if `clips` hold enough false positives.
    """
    crf = OnnxCrf(network)
    excerpts = [
        excerpt for clip in clips if not clip.augmented for excerpt in extract_excerpts(clip)
    ]
    features = [ClipFeatures.from_crf(crf, clip) for clip in (*clips, *excerpts)]
    output_layer = fit_classifier(features, config)
    _save_classifier(network, output_layer, config.min_crf_logit, output_directory)
    false_positive_count = sum((clip.track_labels == 0).sum() for clip in clips)
    if false_positive_count < config.min_filter_false_positives:
        logger.info(
            "%s not fitted: only %d false positives", FACE_FILTER_FILE, false_positive_count
        )
        return
    with write_atomically(output_directory / FACE_FILTER_FILE) as temporary_path:
        temporary_path.write_text(json.dumps(fit_false_positive_filter(clips, config).to_json()))


def _adapt_and_save(
    clips: Sequence[LabeledClip], output_directory: Path, config: FittingConfig
) -> None:
    network = locate_classifier(None).read_bytes()
    bundled = Classifier(network)
    features = [ClipFeatures.from_crf(bundled.crf, clip) for clip in clips]
    output_layer = adapt_classifier(bundled.logistic_model, features, config)
    # No minimum CRF logit: the user's labels may override the CRF.
    _save_classifier(network, output_layer, -math.inf, output_directory)


def _save_classifier(
    network: bytes, output_layer: LogisticModel, min_crf_logit: float, output_directory: Path
) -> None:
    model = onnx.load_model_from_string(network)
    metadata = {entry.key: entry.value for entry in model.metadata_props} | {
        "blurguard_format": MODEL_FORMAT,
        "weigher": json.dumps(output_layer.to_json()),
        "least_field_odds": str(min_crf_logit),
    }
    onnx.helper.set_model_props(model, metadata)
    with write_atomically(output_directory / CLASSIFIER_FILE) as temporary_path:
        temporary_path.write_bytes(model.SerializeToString())
