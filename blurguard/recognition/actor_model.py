"""Gandhi and Ronfard's actor model: a head and shoulders, each a set of optional blob clusters.

Lengths are in face sizes, with the origin at the neck. A window is identified by its neck position.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Self

import cv2
import numpy as np

from blurguard.recognition.descriptors import (
    BLOB_APPEARANCE_COLUMNS,
    BLOB_COLUMN_COUNT,
    BLOB_LOG_SIZE_COLUMN,
    BLOB_POSITION_COLUMNS,
    BLOB_Y_COLUMN,
    mirror_blobs,
)
from blurguard.utils.geometry import Array, as_float32, match_greedy


class BodyPart(IntEnum):
    """A row of `PART_BOXES_FACE_SIZES`."""

    HEAD = 0
    SHOULDERS = 1


NECK_OFFSET_FACE_SIZES = np.array([0, 0.65])  # from the face's center
PART_BOXES_FACE_SIZES = np.array([(-0.6, -1.5, 0.6, 0), (-1.1, 0, 1.1, 1.8)])


@dataclass(frozen=True)
class ActorModelConfig:
    """Tunables of `ActorModel`. Squared distances are in standard deviations."""

    # How much each column of one blob varies between observations. A few key frames cannot
    # estimate that, so this is the prior.
    prior_std: tuple[float, ...] = (20, 5, 6, 0.5, 0.4, 0.4, 0.35, 0.36, 0.33)
    prior_observation_count: int = 3
    max_cluster_squared_distance: float = 6.0  # for a blob to join a cluster
    max_clusters_per_part: int = 24
    count_exponent: float = 1.5  # of a cluster's blob count, in its weight
    size_exponent: float = 0.5  # of a cluster's size, in its weight
    neighbor_count: int = 24  # the k of the kNN search
    max_appearance_squared_distance: float = 9.0
    similarity_squared_distance: float = 4  # over which similarity falls by a factor of e
    vote_cell_face_sizes: float = 0.25
    vote_margin_face_sizes: float = 2  # around the necks, so that all parts lie on the grid
    vote_sigma_cells: float = 1.3
    # The windows that are tried around a known face.
    neck_shifts_face_sizes: tuple[tuple[float, float], ...] = (
        (0, 0),
        (-0.2, 0),
        (0.2, 0),
        (0, -0.15),
        (0, 0.15),
    )


DEFAULT_ACTOR_MODEL_CONFIG = ActorModelConfig()


@dataclass(frozen=True)
class BlobMatches:
    """The M (cluster, blob) pairs that survive the kNN reduction, sorted by cluster."""

    cluster_indexes: Array  # (M,)
    blob_indexes: Array  # (M,)
    positions: Array  # (M, 2), of the blobs
    similarities: Array  # (M,), of appearance alone


@dataclass(frozen=True)
class ActorModel:
    """K Gaussian clusters of blobs."""

    means: Array  # (K, BLOB_COLUMN_COUNT)
    stds: Array  # (K, BLOB_COLUMN_COUNT): the square root of a diagonal covariance
    parts: Array  # (K,) `BodyPart` values
    weights: Array  # (K,), summing to 1 within each part
    config: ActorModelConfig

    @classmethod
    def fit(
        cls, key_frame_blobs: Sequence[Array], config: ActorModelConfig = DEFAULT_ACTOR_MODEL_CONFIG
    ) -> Self:
        """Return the model of one (N, 9) blob array per key frame, and of their mirror images."""
        blob_sets = [*key_frame_blobs, *map(mirror_blobs, key_frame_blobs)]
        counts, means, stds = _cluster_blobs(blob_sets, config)
        # Blobs that recur belong to the person and not the background. Large ones are more stable.
        size_factors = np.exp(config.size_exponent * means[:, BLOB_LOG_SIZE_COLUMN].clip(max=0))
        weights = counts**config.count_exponent * size_factors
        parts = np.where(means[:, BLOB_Y_COLUMN] > 0, BodyPart.SHOULDERS, BodyPart.HEAD)
        rankings = [
            np.flatnonzero(parts == part)[np.argsort(-weights[parts == part])] for part in BodyPart
        ]
        selected = np.concatenate([ranking[: config.max_clusters_per_part] for ranking in rankings])
        parts, weights = parts[selected], weights[selected]
        part_totals = np.bincount(parts, weights, minlength=len(BodyPart))
        return cls(means[selected], stds[selected], parts, weights / part_totals[parts], config)

    def match_blobs(self, blobs: Array) -> BlobMatches:
        """Return each cluster's nearest `blobs` in appearance. They are (N, 9), in face sizes."""
        columns, neighbor_count = BLOB_APPEARANCE_COLUMNS, self.config.neighbor_count
        z_scores = (blobs[:, columns] - self.means[:, None, columns]) / self.stds[:, None, columns]
        distances = np.einsum("cbd,cbd->cb", z_scores, z_scores)
        is_match = distances < self.config.max_appearance_squared_distance
        if len(blobs) > neighbor_count:
            partitioned = np.partition(distances, neighbor_count, axis=1)
            is_match &= distances <= partitioned[:, neighbor_count, None]
        cluster_indexes, blob_indexes = np.nonzero(is_match)
        similarities = np.exp(-distances[is_match] / self.config.similarity_squared_distance)
        positions = blobs[blob_indexes, BLOB_POSITION_COLUMNS]
        return BlobMatches(cluster_indexes, blob_indexes, positions, similarities)

    def select_windows(self, matches: BlobMatches, necks: Array, max_count: int) -> Array:
        """Return the up to `max_count` rows of the (W, 2) `necks` that `matches` support best."""
        cell_size, margin = self.config.vote_cell_face_sizes, self.config.vote_margin_face_sizes
        origin = necks.min(axis=0) - margin
        width, height = np.ceil((necks.max(axis=0) + margin - origin) / cell_size).astype(int)

        def to_cells(positions: Array) -> tuple[Array, Array]:
            x, y = ((positions - origin) / cell_size).astype(int).T
            return y.clip(0, height - 1), x.clip(0, width - 1)

        # A window needs a matched blob in each part. Integral images count them.
        support = np.ones(len(necks))
        for part in np.unique(self.parts):
            occupancy = np.zeros((height, width), np.uint8)
            occupancy[to_cells(matches.positions[self.parts[matches.cluster_indexes] == part])] = 1
            integral = cv2.integral(occupancy)
            part_boxes = np.tile(necks - origin, 2) + PART_BOXES_FACE_SIZES[part]
            x1, y1, x2, y2 = np.round(part_boxes / cell_size).astype(int).T
            support *= integral[y2, x2] - integral[y1, x2] - integral[y2, x1] + integral[y1, x1] > 0
        # The remaining windows are ranked by Hough voting: each match votes for a neck position.
        votes = np.zeros((height, width), np.float32)
        vote_weights = matches.similarities * self.weights[matches.cluster_indexes]
        np.add.at(votes, to_cells(self._predict_necks(matches)), vote_weights)
        support *= cv2.GaussianBlur(votes, (0, 0), self.config.vote_sigma_cells)[to_cells(necks)]
        best_indexes = np.argsort(-support)[:max_count]
        return necks[best_indexes[support[best_indexes] > 0]]

    def score_windows(self, matches: BlobMatches, necks: Array) -> Array:
        """Return a score from 0 to 1 for each of the (W, 2) `necks`.

        The score is the geometric mean over the parts of the weighted similarity of `matches`.
        """
        clusters = matches.cluster_indexes
        if not len(clusters) or not len(necks):
            return np.zeros(len(necks))
        position_stds = self.stds[clusters, BLOB_POSITION_COLUMNS]
        z_scores = as_float32((self._predict_necks(matches) - necks[:, None]) / position_stds)
        similarities = (
            matches.similarities
            * self.weights[clusters]
            * np.exp(-np.einsum("wpd,wpd->wp", z_scores, z_scores) / 2)
        )
        # Approximate one-to-one assignment: each cluster bids for its best blob, and each blob
        # goes to its highest bid.
        bids = _keep_group_maxima(similarities, clusters)
        blob_order = np.argsort(matches.blob_indexes, kind="stable")  # the inverted index
        winning_bids = _keep_group_maxima(bids[:, blob_order], matches.blob_indexes[blob_order])
        parts = np.unique(self.parts)
        part_scores = winning_bids @ (self.parts[clusters[blob_order], None] == parts)
        return part_scores.prod(axis=1) ** (1 / len(parts))

    def score_crop(self, blobs: Array) -> float:
        """Return the best window score for the (N, 9) `blobs` of a crop around a known face."""
        necks = np.array(self.config.neck_shifts_face_sizes)
        return float(self.score_windows(self.match_blobs(blobs), necks).max())

    def _predict_necks(self, matches: BlobMatches) -> Array:
        return matches.positions - self.means[matches.cluster_indexes, BLOB_POSITION_COLUMNS]


def _cluster_blobs(
    blob_sets: Sequence[Array], config: ActorModelConfig
) -> tuple[Array, Array, Array]:
    """Return each cluster's blob count, mean and std. A cluster takes at most one blob per set."""
    prior_std, prior_count = np.array(config.prior_std), config.prior_observation_count
    counts = np.zeros(sum(map(len, blob_sets)))
    sums, square_sums = np.zeros((2, len(counts), BLOB_COLUMN_COUNT))
    cluster_count = 0
    for blob_set in blob_sets:
        blobs = blob_set[_is_inside_any_part(blob_set[:, BLOB_POSITION_COLUMNS])].astype(float)
        means = sums[:cluster_count] / counts[:cluster_count, None]
        distances = np.square((blobs[:, None] - means) / prior_std).sum(axis=-1)
        cluster_by_row = dict(match_greedy(distances, config.max_cluster_squared_distance))
        for row in range(len(blobs)):
            if row not in cluster_by_row:
                cluster_by_row[row] = cluster_count
                cluster_count += 1
        rows, clusters = list(cluster_by_row), list(cluster_by_row.values())
        counts[clusters] += 1
        sums[clusters] += blobs[rows]
        square_sums[clusters] += np.square(blobs[rows])
    counts, sums = counts[:cluster_count], sums[:cluster_count]
    means = sums / counts[:, None]
    scatter = square_sums[:cluster_count] - sums * means
    variances = (scatter + prior_count * prior_std**2) / (counts + prior_count - 1)[:, None]
    return counts, means, np.sqrt(variances)


def _is_inside_any_part(positions: Array) -> Array:
    top_left, bottom_right = PART_BOXES_FACE_SIZES[:, :2], PART_BOXES_FACE_SIZES[:, 2:]
    is_inside = (positions[:, None] >= top_left) & (positions[:, None] < bottom_right)
    return is_inside.all(axis=-1).any(axis=1)


def _keep_group_maxima(values: Array, group_ids: Array) -> Array:
    """Return `values` with all zeroed but each row's maximum in each run of equal `group_ids`."""
    starts = np.flatnonzero(np.diff(group_ids, prepend=-1))
    maxima = np.maximum.reduceat(values, starts, axis=1)
    return values * (values >= np.repeat(maxima, np.diff(starts, append=len(group_ids)), axis=1))
