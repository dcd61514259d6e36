"""Inference with the exported DNN-CRF, pooled into one feature vector per person."""

from collections.abc import Iterable, Sequence
from itertools import islice
from pathlib import Path

import numpy as np

from blurguard.classification.features import (
    APPEARANCE_FEATURE_COUNT,
    MOTION_FEATURE_COUNT,
    MOTION_FEATURES,
    FeatureSample,
)
from blurguard.runtime.sessions import open_session
from blurguard.utils.geometry import Array

BATCH_SIZE = 16  # feature samples per inference call
MAX_SAMPLE_LOGIT = 6.0  # in magnitude; the trained logistic model depends on it
# The columns of a person's feature vector: the CRF logit, the same logit for a photo and 0 for a
# video, the motion features, and the appearance features.
CRF_LOGIT_COLUMN = 0
PHOTO_LOGIT_COLUMN = 1
PERSON_FEATURE_COUNT = 2 + MOTION_FEATURE_COUNT + APPEARANCE_FEATURE_COUNT
_IS_STILL_COLUMN = MOTION_FEATURES.index("is still")


def pad_and_stack(arrays: Sequence[Array], length: int) -> Array:
    """Return `arrays` as one float32 batch, each zero-padded to `length` along its first axis."""
    batch = np.zeros((len(arrays), length, *arrays[0].shape[1:]), np.float32)
    for padded, array in zip(batch, arrays, strict=True):
        padded[: len(array)] = array
    return batch


class OnnxCrf:
    """An ONNX session of the DNN-CRF, opened from a path or from the model's bytes.

    `fixed_labels` has one entry per person: 1 clamps them to subject, -1 clamps them to
    passer-by, and 0 leaves them free.
    """

    def __init__(self, model: bytes | Path) -> None:
        self._session = open_session(model)
        self.metadata: dict[str, str] = self._session.get_modelmeta().custom_metadata_map

    def infer_marginals(self, batch: Sequence[FeatureSample], fixed_labels: Array) -> Array:
        """Return the (samples, padded faces) subject probabilities for `batch`."""
        length = max(int(self.metadata["core"]), *(len(sample.person_indexes) for sample in batch))
        inputs = {
            "motion": [sample.motion for sample in batch],
            "appearance": [sample.appearance for sample in batch],
            "present": [np.ones(len(sample.person_indexes)) for sample in batch],
            "known": [fixed_labels[sample.person_indexes] for sample in batch],
        }
        feed = {name: pad_and_stack(arrays, length) for name, arrays in inputs.items()}
        return self._session.run(None, feed)[0]

    def compute_person_features(
        self, samples: Iterable[FeatureSample], fixed_labels: Array
    ) -> Array:
        """Return a (people, PERSON_FEATURE_COUNT) matrix: each person's mean over `samples`."""
        totals = np.zeros((len(fixed_labels), PERSON_FEATURE_COUNT))
        counts = np.zeros((len(fixed_labels), 1))
        sample_iterator = iter(samples)
        while batch := list(islice(sample_iterator, BATCH_SIZE)):
            batch_marginals = self.infer_marginals(batch, fixed_labels)
            for sample, padded_marginals in zip(batch, batch_marginals, strict=True):
                marginals = padded_marginals[: len(sample.person_indexes)].astype(float)
                marginals = np.clip(marginals, 1e-6, 1 - 1e-6)
                logits = np.log(marginals / (1 - marginals))
                logits = np.clip(logits, -MAX_SAMPLE_LOGIT, MAX_SAMPLE_LOGIT)
                photo_logits = logits * (sample.motion[:, _IS_STILL_COLUMN] > 0)
                totals[sample.person_indexes] += np.column_stack(
                    [logits, photo_logits, sample.motion, sample.appearance]
                )
                counts[sample.person_indexes] += 1
        return totals / np.maximum(counts, 1)
