"""Face embeddings for recognition, from SFace."""

from collections.abc import Hashable
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any, Protocol

import cv2
import numpy as np

from blurguard.detection.detections import (
    HIGH_CONFIDENCE_SCORE,
    LANDMARKS,
    LEFT_EYE,
    RIGHT_EYE,
    SCORE,
)
from blurguard.progress import FractionCallback, discard_progress
from blurguard.runtime.model_store import HubModel, locate_hub_model
from blurguard.runtime.sessions import open_session
from blurguard.utils.geometry import Array, compute_box_sizes

SFACE = HubModel(
    "opencv/face_recognition_sface",
    "3d7082438a6e4551e840c9b2bb60b71e8da4b524",
    "face_recognition_sface_2021dec.onnx",
    "0ba9fbfa01b5270c96627c4ef784da859931e02f04419c829e83484087c34e79",
)
INPUT_SIDE_PX = 112
# The eyes, nose and mouth corners in the network's input, as x + iy.
REFERENCE_LANDMARKS_PX = np.array(
    [
        38.2946 + 51.6963j,
        73.5318 + 51.5014j,
        56.0252 + 71.7366j,
        41.5493 + 92.3655j,
        70.7299 + 92.2041j,
    ]
)


@dataclass(frozen=True)
class FaceQualityConfig:
    """Tunables of `score_face_quality`."""

    min_score: float = HIGH_CONFIDENCE_SCORE
    min_face_px: int = 36  # the embedding of a smaller face is noise
    profile_eye_distance_face_sizes: float = 0.2  # at or below this, the face is in profile
    frontal_eye_distance_face_sizes: float = 0.4


DEFAULT_FACE_QUALITY_CONFIG = FaceQualityConfig()


class FaceEmbedder(Hashable, Protocol):
    """A face recognition model, with its decision thresholds on cosine similarity."""

    match_similarity: float  # at or above this, two faces show one person
    mismatch_similarity: float  # below this, they show different people

    def embed(self, face: Array) -> Array:
        """Return the unit-length embedding of `face`, a crop from `align_face`."""


def score_face_quality(
    detection: Array, config: FaceQualityConfig = DEFAULT_FACE_QUALITY_CONFIG
) -> float:
    """Return how suitable `detection` is for embedding; higher is better.

    The result is 0 for a bare box, and for a face that is small, low-confidence or in profile.
    """
    size_px = float(compute_box_sizes(detection))
    is_bare_box = len(detection) <= SCORE
    if is_bare_box or detection[SCORE] < config.min_score or size_px < config.min_face_px:
        return 0
    eye_distance = float(np.linalg.norm(detection[RIGHT_EYE] - detection[LEFT_EYE])) / size_px
    if eye_distance <= config.profile_eye_distance_face_sizes:
        return 0
    frontality = min(eye_distance, config.frontal_eye_distance_face_sizes)
    return float(detection[SCORE]) * min(size_px, INPUT_SIDE_PX) * frontality


def align_face(image: Array, detection: Array) -> Array:
    """Return the (112, 112, 3) crop of `image` at `detection`, aligned for the network.

    The alignment is the least-squares similarity transform onto the reference landmarks.
    """
    x, y = detection[LANDMARKS].reshape(-1, 2).T
    landmarks, reference = x + 1j * y, REFERENCE_LANDMARKS_PX
    centered = landmarks - landmarks.mean()
    # One complex factor holds both rotation and scale.
    factor = np.vdot(centered, reference - reference.mean()) / np.vdot(centered, centered).real
    shift = reference.mean() - factor * landmarks.mean()
    matrix = np.array(
        [[factor.real, -factor.imag, shift.real], [factor.imag, factor.real, shift.imag]]
    )
    return cv2.warpAffine(image, matrix, (INPUT_SIDE_PX, INPUT_SIDE_PX))


class SFace:
    """The SFace model at `path`, as a `FaceEmbedder`. It loads on first use."""

    # OpenCV uses one threshold, 0.363. A similarity between these two is inconclusive.
    match_similarity = 0.42
    mismatch_similarity = 0.2

    def __init__(self, path: Path) -> None:
        self._path = path

    @cached_property
    def _session(self) -> Any:
        return open_session(self._path)

    def embed(self, face: Array) -> Array:
        blob = cv2.dnn.blobFromImage(face, swapRB=True)  # 0 to 255: the network normalizes it
        vector = self._session.run(None, {self._session.get_inputs()[0].name: blob})[0].ravel()
        return vector / np.linalg.norm(vector)


_load = cache(SFace)


def load_face_embedder(
    model_directory: Path | None,
    on_download: FractionCallback = discard_progress,
    retry_download: bool = False,
) -> FaceEmbedder | None:
    """Return SFace from `model_directory` or the hub, or None if it is unavailable.

    `on_download` receives the download's progress. `retry_download` ignores a recent failure.
    """
    path = locate_hub_model(SFACE, model_directory, on_download, retry_download)
    return _load(path) if path else None
