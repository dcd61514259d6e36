"""Appearance similarity between tracks of one video, as the logit that they are one person.

The logistic coefficients come from `models/calibration.json`, fitted to the tracks of
`benchmarks/people.json`. `recognition.gallery` compares tracks with reference images instead.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from blurguard.features.descriptor import compute_color_distance
from blurguard.features.dinov2 import FACE_TOKEN_COLUMNS
from blurguard.features.embedding import FaceEmbedder
from blurguard.runtime.model_store import load_calibration
from blurguard.tracking.cooccurrence import LinkedTracks
from blurguard.tracking.scan import Scan
from blurguard.tracking.tracks import MEAN_HISTOGRAM
from blurguard.utils.geometry import Array, as_float32

# Added to a distance before its logarithm is taken. The fitted coefficients depend on both.
COLOR_DISTANCE_FLOOR = 0.03
TOKEN_DISTANCE_FLOOR = 0.02


@dataclass(frozen=True)
class SimilarityConfig:
    """How face embeddings enter the similarity logit."""

    face_match_logit: float = 4.0  # added when the embeddings match
    face_mismatch_logit: float = -np.inf  # added when they are of different faces
    max_embedding_count: int = 12  # per appearance


DEFAULT_SIMILARITY_CONFIG = SimilarityConfig()


@dataclass(frozen=True)
class Appearance:
    """The appearance features of one person, pooled over their tracks."""

    color_histograms: Array  # (2, bins): head and chest
    face_token: Array | None  # the unit-length DINOv2 token at the face
    embeddings: Array  # (N, D) unit-length face embeddings; N may be 0
    shot_index: int

    @classmethod
    def from_tracks(
        cls, tracks: LinkedTracks, scan: Scan, config: SimilarityConfig = DEFAULT_SIMILARITY_CONFIG
    ) -> Self:
        """Return the pooled appearance of `tracks`, which belong to `scan`."""
        color_histograms = np.average(
            [as_float32(track.color_histograms[MEAN_HISTOGRAM]) for track in tracks],
            axis=0,
            weights=[len(track.attributes) for track in tracks],
        )
        face_token = None
        if (context_features := average_context_features(tracks)) is not None:
            face_token = context_features[FACE_TOKEN_COLUMNS]
            face_token = face_token / np.linalg.norm(face_token)
        embeddings = [embedding for track in tracks for embedding in track.embeddings]
        stride = len(embeddings) // config.max_embedding_count + 1
        shot_index = scan.get_shot_index(tracks[0])
        return cls(color_histograms, face_token, np.array(embeddings[::stride]), shot_index)


def average_context_features(tracks: LinkedTracks) -> Array | None:
    """Return the float32 mean of the context features of `tracks`, or None if none has any."""
    features = [
        as_float32(track.context_features) for track in tracks if track.context_features is not None
    ]
    weights = [track.context_sample_count for track in tracks if track.context_features is not None]
    return as_float32(np.average(features, axis=0, weights=weights)) if features else None


def compute_similarity(
    first: Appearance,
    second: Appearance,
    face_embedder: FaceEmbedder | None,
    config: SimilarityConfig = DEFAULT_SIMILARITY_CONFIG,
) -> float:
    """Return the logit that `first` and `second` are one person.

    About 1 pair of different people in 500 exceeds 1. `face_embedder` supplies the thresholds
    for face embeddings, which are ignored without it.
    """
    calibration, features = load_calibration(), compute_similarity_features(first, second)
    has_tokens = "token_similarity" in features
    fit = calibration.track_similarity if has_tokens else calibration.track_similarity_color_only
    logit = fit["bias"] + fit["color_similarity"] * features["color_similarity"]
    if has_tokens:
        logit += fit["token_similarity"] * features["token_similarity"]
    # Lighting changes at a cut, so the same difference counts for less across one.
    logit += calibration.track_similarity["across_cut"] * features["across_cut"]
    is_same_face = match_face_embeddings(first.embeddings, second.embeddings, face_embedder)
    if is_same_face is None:
        return logit
    return logit + (config.face_match_logit if is_same_face else config.face_mismatch_logit)


def compute_similarity_features(first: Appearance, second: Appearance) -> dict[str, float]:
    """Return the features of the similarity fit for `first` and `second`, by coefficient name.

    "token_similarity" is absent unless both have a face token.
    """
    color_distance = compute_color_distance(first.color_histograms, second.color_histograms)
    features = {
        "color_similarity": -float(np.log(color_distance + COLOR_DISTANCE_FLOOR)),
        "across_cut": float(first.shot_index != second.shot_index),
    }
    if first.face_token is not None and second.face_token is not None:
        cosine = (first.face_token * second.face_token).sum()
        features["token_similarity"] = float(compute_token_similarity(cosine))
    return features


def compute_token_similarity(cosines: Array) -> Array:
    """Return the negative log cosine distance for each of the `cosines` between DINOv2 tokens."""
    return -np.log(1 + TOKEN_DISTANCE_FLOOR - cosines)


def match_face_embeddings(
    gallery_embeddings: Array, probe_embeddings: Array, face_embedder: FaceEmbedder | None
) -> bool | None:
    """Return True for one face, False for different faces, and None if inconclusive.

    Each row of the (M, D) `probe_embeddings` is compared with its nearest row of the (N, D)
    `gallery_embeddings`, against the thresholds of `face_embedder`.
    """
    if face_embedder is None or not len(gallery_embeddings) or not len(probe_embeddings):
        return None
    cosines = np.einsum("ad,bd->ab", gallery_embeddings, probe_embeddings).max(axis=0)
    if np.median(cosines) >= face_embedder.match_similarity:
        return True
    return False if cosines.max() < face_embedder.mismatch_similarity else None
