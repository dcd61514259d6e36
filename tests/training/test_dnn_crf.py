from itertools import product

import numpy as np
import pytest
import torch

from blurguard.classification.classifier import load_classifier
from blurguard.classification.crf import CRF_LOGIT_COLUMN, OnnxCrf, pad_and_stack
from blurguard.classification.features import (
    APPEARANCE_FEATURE_COUNT,
    MOTION_FEATURE_COUNT,
    FeatureSample,
)
from blurguard.training.dnn_crf import CORE_SIZE, DnnCrf, Ensemble, PairwiseCrf, export_onnx

INPUT_WIDTHS = MOTION_FEATURE_COUNT, APPEARANCE_FEATURE_COUNT


def generate_energies(face_count, seed):
    """Return random unary and pairwise energies, and the presence mask, for a batch of one."""
    torch.manual_seed(seed)
    width = max(face_count, CORE_SIZE)
    present = (torch.arange(width) < face_count).float()[None]
    return 3 * torch.rand(1, width, 2), torch.rand(1, width, width, 2, 2), present


def enumerate_labelings(unary, pairwise, face_count):
    """Return every labeling and its probability, by brute force."""
    unary, pairwise, faces = unary[0].tolist(), pairwise[0].tolist(), range(face_count)
    labelings = list(product((0, 1), repeat=face_count))
    energies = [
        sum(unary[i][labels[i]] for i in faces)
        + sum(pairwise[i][j][labels[i]][labels[j]] for i in faces for j in faces if i != j)
        for labels in labelings
    ]
    probabilities = torch.softmax(-torch.tensor(energies, dtype=torch.double), 0)
    return np.array(labelings), probabilities.numpy()


def generate_sample(face_count):
    rng = np.random.default_rng(face_count)
    features = (np.float32(rng.normal(0.3, 0.6, (face_count, width))) for width in INPUT_WIDTHS)
    return FeatureSample(0, np.arange(face_count), *features)


@pytest.fixture(scope="module")
def exported_ensemble():
    """An untrained ensemble, and its ONNX export."""
    torch.manual_seed(0)
    ensemble = Ensemble([DnnCrf(*INPUT_WIDTHS), DnnCrf(*INPUT_WIDTHS)]).eval()
    return ensemble, OnnxCrf(export_onnx(ensemble, INPUT_WIDTHS, {"core": str(CORE_SIZE)}))


@pytest.mark.parametrize("face_count", [1, 2, 5, CORE_SIZE, CORE_SIZE + 1])
@pytest.mark.parametrize("seed", range(3))
def test_crf_matches_enumeration(face_count, seed):
    unary, pairwise, present = generate_energies(face_count, seed)
    labelings, probabilities = enumerate_labelings(unary, pairwise, face_count)
    marginals = PairwiseCrf().compute_marginals(unary, pairwise, present)[0, :face_count]
    assert marginals.numpy() == pytest.approx(probabilities @ labelings, abs=1e-4)
    labels = np.random.default_rng(seed).integers(-1, 2, face_count)
    is_consistent = ((labelings == labels) | (labels < 0)).all(axis=1)
    padded_labels = torch.from_numpy(pad_and_stack([labels], present.shape[1]))
    log_likelihood = PairwiseCrf().compute_log_likelihood(unary, pairwise, present, padded_labels)
    expected = np.log(probabilities[is_consistent].sum())
    assert log_likelihood.item() == pytest.approx(expected, abs=2e-3)


def test_crowd_marginals_approximate_enumeration():
    unary, pairwise, present = generate_energies(11, 0)
    pairwise /= 10  # the network averages over the other faces
    labelings, probabilities = enumerate_labelings(unary, pairwise, 11)
    marginals = PairwiseCrf().compute_marginals(unary, pairwise, present)[0]
    assert marginals.numpy() == pytest.approx(probabilities @ labelings, abs=0.05)


def test_unpadded_input_is_rejected():
    with pytest.raises(ValueError, match="padded faces"):
        PairwiseCrf().compute_marginals(
            torch.rand(1, 2, 2), torch.rand(1, 2, 2, 2, 2), torch.ones(1, 2)
        )


@pytest.mark.parametrize("face_count", [1, 4, 12, 100])
def test_exported_network_matches_torch(exported_ensemble, face_count):
    ensemble, onnx_crf = exported_ensemble
    sample, known = generate_sample(face_count), np.resize([0, 0, 0, 1, 0, -1], face_count)
    inputs = sample.motion, sample.appearance, np.ones(face_count), known
    padded = (pad_and_stack([array], max(face_count, CORE_SIZE)) for array in inputs)
    expected = ensemble(*map(torch.from_numpy, padded))
    actual = onnx_crf.infer_marginals([sample], known)
    assert actual == pytest.approx(expected.detach().numpy(), abs=1e-4)
    assert np.all(actual[0, :face_count][known == 1] > 0.999)
    assert np.all(actual[0, :face_count][known == -1] < 0.001)


def test_person_features_are_invariant_to_face_order():
    sample, crf = generate_sample(30), load_classifier(None).crf
    order = np.random.default_rng(0).permutation(30)
    shuffled = FeatureSample(
        0, sample.person_indexes[order], sample.motion[order], sample.appearance[order]
    )
    known = np.zeros(30)
    assert crf.compute_person_features([shuffled], known) == pytest.approx(
        crf.compute_person_features([sample], known), abs=1e-3
    )


def test_known_label_changes_the_logit_of_another_face():
    sample, crf = generate_sample(2), load_classifier(None).crf
    beside_subject, beside_passerby = (
        crf.compute_person_features([sample], np.array([label, 0]))[1, CRF_LOGIT_COLUMN]
        for label in (1, -1)
    )
    assert abs(beside_subject - beside_passerby) > 0.01
