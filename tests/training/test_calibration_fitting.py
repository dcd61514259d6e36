from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from blurguard import Settings
from blurguard.errors import UsageError
from blurguard.pipeline.models import load_model_bundle
from blurguard.runtime.model_store import load_calibration, read_calibration
from blurguard.training.calibration import (
    CalibrationSamples,
    Sample,
    collect_samples,
    fit_calibration,
    write_calibration,
)
from blurguard.utils.logistic import sigmoid

PEOPLE_FILE = Path(__file__).parents[2] / "benchmarks" / "people.json"
SAMPLE_COUNT = 20000


def generate_samples(coefficients, offsets=0, seed=0, **extra_features):
    """Return samples whose labels follow the logistic model `coefficients` plus `offsets`."""
    rng = np.random.default_rng(seed)
    names = [name for name in coefficients if name != "bias"]
    weights = np.array([coefficients[name] for name in names])
    # Each feature moves the logit by about 1, around a mean logit of 0.
    features = rng.normal(-coefficients["bias"] / len(names), 1, (SAMPLE_COUNT, len(names)))
    features /= weights
    logits = features @ weights + coefficients["bias"] + offsets
    labels = rng.random(SAMPLE_COUNT) < sigmoid(logits)
    columns = dict(zip(names, features.T, strict=True)) | extra_features
    return [
        Sample(dict(zip(columns, row, strict=True)), label)
        for *row, label in zip(*columns.values(), labels, strict=True)
    ]


def generate_noise(seed):
    return np.random.default_rng(seed).normal(0, 1, SAMPLE_COUNT)


@pytest.fixture(scope="module")
def samples():
    """Samples that follow the three bundled fits which have no offset."""
    bundled = load_calibration()
    return CalibrationSamples(
        generate_samples(bundled.face_probability),
        generate_samples(bundled.track_similarity),
        generate_samples(
            bundled.reference_match,
            head_token_similarity=generate_noise(1),
            chest_token_similarity=generate_noise(2),
        ),
    )


def test_known_coefficients_are_recovered_and_stored(samples, tmp_path):
    write_calibration(fit_calibration(samples), tmp_path / "calibration.json")
    fitted, bundled = read_calibration(tmp_path / "calibration.json"), load_calibration()
    for fit_name in ("face_probability", "track_similarity", "reference_match"):
        expected = dict(getattr(bundled, fit_name))
        assert dict(getattr(fitted, fit_name)) == pytest.approx(expected, rel=0.08)
    # The token features are noise, so they add nothing to the color logit.
    expected = dict.fromkeys(bundled.reference_match_tokens, 0)
    assert dict(fitted.reference_match_tokens) == pytest.approx(expected, abs=0.06)


def test_color_only_fit_shares_the_cut_weight(samples):
    expected = dict(load_calibration().track_similarity_color_only)
    across_cut = generate_noise(3) > 0
    pairs = generate_samples(
        expected, 2 * across_cut, across_cut=across_cut, token_similarity=generate_noise(4)
    )
    fitted = fit_calibration(replace(samples, track_pairs=pairs))
    assert fitted.track_similarity["across_cut"] == pytest.approx(2, rel=0.08)
    assert fitted.track_similarity_color_only == pytest.approx(expected, rel=0.08)


def test_token_fit_recovers_the_evidence_that_colors_lack(samples):
    # Gaussian features that are independent given the class add their log-likelihood ratios:
    # unit variance and a class separation of d give weight d and bias -d^2 / 2.
    separations = {"head_token_similarity": 1.5, "chest_token_similarity": 1.0}
    rng = np.random.default_rng(5)
    pairs = [
        pair._replace(
            features=pair.features
            | {name: rng.normal(gap * pair.is_positive) for name, gap in separations.items()}
        )
        for pair in samples.reference_pairs
    ]
    fitted = fit_calibration(replace(samples, reference_pairs=pairs))
    expected = separations | {"bias": -(1.5**2 + 1.0**2) / 2}
    assert fitted.reference_match_tokens == pytest.approx(expected, rel=0.08)


def test_undetermined_fit_is_named_in_the_error(samples):
    positives = [sample for sample in samples.faces if sample.is_positive]
    with pytest.raises(UsageError, match="face_probability: it needs both classes"):
        fit_calibration(replace(samples, faces=positives))
    single_shot_pairs = [
        pair._replace(features=pair.features | {"across_cut": 0}) for pair in samples.track_pairs
    ]
    with pytest.raises(UsageError, match="track_similarity: across_cut is the same"):
        fit_calibration(replace(samples, track_pairs=single_shot_pairs))


def test_labeled_clip_yields_every_feature(shared, context_encoder):
    label_path = shared / "footage" / "rugby-players-leave-pitch.labels.json"
    collected = collect_samples([label_path], PEOPLE_FILE, load_model_bundle(Settings()))
    bundled = load_calibration()
    for group, coefficient_names in (
        (collected.faces, {*bundled.face_probability}),
        (collected.track_pairs, {*bundled.track_similarity}),
        (collected.reference_pairs, {*bundled.reference_match, *bundled.reference_match_tokens}),
    ):
        assert {name for sample in group for name in sample.features} == coefficient_names - {
            "bias"
        }
        assert all(np.isfinite(list(sample.features.values())).all() for sample in group)
    distances = [pair.features["log_color_distance"] for pair in collected.reference_pairs]
    is_same = np.array([pair.is_positive for pair in collected.reference_pairs])
    assert np.mean(distances, where=is_same) < np.mean(distances, where=~is_same)
