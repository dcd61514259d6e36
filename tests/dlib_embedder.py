"""A `FaceEmbedder` on dlib's 128-dimensional model, as a test substitute for SFace."""

from importlib.util import find_spec
from pathlib import Path
from threading import Lock

import dlib
import numpy as np

MODELS = Path(find_spec("face_recognition_models").origin).with_name("models")


class DlibEmbedder:
    match_similarity = 0.94  # dlib's distance of 0.48, as a cosine
    mismatch_similarity = 0.905  # dlib's distance of 0.61

    def __init__(self):
        self._landmark_predictor = dlib.shape_predictor(
            str(MODELS / "shape_predictor_5_face_landmarks.dat")
        )
        self._network = dlib.face_recognition_model_v1(
            str(MODELS / "dlib_face_recognition_resnet_model_v1.dat")
        )
        self._lock = Lock()

    def embed(self, face):
        rgb = np.ascontiguousarray(face[..., ::-1])
        with self._lock:
            landmarks = self._landmark_predictor(rgb, dlib.rectangle(14, 26, 98, 110))
            vector = np.array(self._network.compute_face_descriptor(rgb, landmarks))
        return vector / np.linalg.norm(vector)
