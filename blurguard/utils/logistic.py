"""Logistic regression over a feature matrix and optional DINOv2 context features."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from blurguard.utils.geometry import Array, as_float32

ContextFeatureRows = Sequence[Array | None]  # per sample: (C,), or None where there are none

STORED_SIGNIFICANT_DIGITS = 5


@dataclass(frozen=True)
class LogisticModel:
    """Two weight vectors, for samples with F features, with or without C context features.

    The weights apply to standardized columns, and end in a bias. The field names are the keys of
    stored models, where "scene" means the context features.
    """

    mean: Array  # (F + C,)
    spread: Array  # (F + C,) standard deviations
    with_scene: Array  # (F + C + 1,) weights
    without_scene: Array  # (F + 1,) weights

    def compute_logits(self, features: Array, context_features: ContextFeatureRows) -> Array:
        """Return (N,) logits for the (N, F) `features` and each row's `context_features`."""
        logits = _apply_weights(self.standardize(features), self.without_scene)
        for index, context in enumerate(context_features):
            if context is not None:
                row = self.standardize(np.append(features[index], context))
                logits[index] = _apply_weights(row, self.with_scene)
        return logits

    def standardize(self, rows: Array) -> Array:
        """Return the z-scores of the (..., F) or (..., F + C) `rows`."""
        column_count = rows.shape[-1]
        return as_float32((rows - self.mean[:column_count]) / self.spread[:column_count])

    def standardize_context(self, context_features: Array) -> Array:
        """Return the z-scores of the (C,) `context_features`."""
        columns = slice(-len(context_features), None)
        return as_float32((context_features - self.mean[columns]) / self.spread[columns])

    def to_json(self) -> dict[str, list[float]]:
        """Return the stored form of the model, with rounded values."""
        return {
            name: [float(f"{value:.{STORED_SIGNIFICANT_DIGITS}g}") for value in values]
            for name, values in vars(self).items()
        }

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        """Return the model whose stored form is `fields`."""
        return cls(**{name: as_float32(values) for name, values in fields.items()})


def _apply_weights(rows: Array, weights: Array) -> Array:
    return (rows * weights[:-1]).sum(axis=-1, dtype=float) + weights[-1]


def sigmoid(logits: Array) -> Array:
    """Return the probabilities for `logits`. The tanh form cannot overflow."""
    return (1 + np.tanh(logits / 2)) / 2
