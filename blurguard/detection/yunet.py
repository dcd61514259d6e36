"""YuNet, the detector for small faces, on onnxruntime or as the compiled `yuface` package."""

import logging
import warnings
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import lru_cache, partial
from importlib.util import find_spec
from math import log
from pathlib import Path

import cv2
import numpy as np

from blurguard.detection.detections import NO_DETECTIONS, suppress_duplicates
from blurguard.errors import SetupError
from blurguard.runtime.model_store import HubModel, locate_hub_model
from blurguard.runtime.sessions import CachedGraph, GpuSessionPool
from blurguard.settings import Device
from blurguard.utils.geometry import Array, as_float32

logger = logging.getLogger(__name__)

YUNET = HubModel(
    "opencv/face_detection_yunet",
    "3cc26e7f1014a5ee5d74a42acee58bafc9d0a310",
    "face_detection_yunet_2023mar.onnx",
    "8f2383e4dd3cfbb4553ea8718107fc0423210dc964f9f4280604804ed2552fa4",
)
GRAPH_FILE = "yunet-1.onnx"
STRIDES_PX = (8, 16, 32)
INPUT_MULTIPLE_PX = max(STRIDES_PX)
GPU_TILE_SHAPE_PX = (416, 704)  # inputs are padded to multiples, so a GPU sees few distinct shapes
GPU_BATCH_SIZE = 4  # the tiles of one 720p frame
# The output channels of each anchor.
_LOGITS = slice(0, 2)  # class and objectness
_CENTER_OFFSET = slice(2, 4)
_LOG_DIMENSIONS = slice(4, 6)
_LANDMARK_OFFSETS = slice(6, 16)


class YuNet(ABC):
    """One inference of YuNet per image, at the image's own resolution."""

    @abstractmethod
    def detect_batch(self, images: Sequence[Array], threshold: float) -> list[Array]:
        """Return the (N, 16) detections above `threshold` for each of the equal-sized `images`."""

    def detect(self, image: Array, threshold: float) -> Array:
        """Return the (N, 16) detections above `threshold` in the BGR `image`."""
        return self.detect_batch([image], threshold)[0]


def load_yunet(model_directory: Path | None, device: Device) -> YuNet:
    """Return the ONNX model on `device`, or `yuface` if its file is in no model location.

    Raises `SetupError` if neither can run on `device`.
    """
    if path := locate_hub_model(YUNET, model_directory):
        return OnnxYuNet(path, device)
    if device not in ("auto", "cpu"):
        raise SetupError(f"running on {device} needs the YuNet file: {YUNET.download_instructions}")
    if find_spec("yuface"):
        logger.info("the YuNet ONNX file is unavailable; falling back to the slower yuface package")
        return CompiledYuNet()
    raise SetupError(f"the YuNet face detector is missing: {YUNET.download_instructions}")


class OnnxYuNet(YuNet):
    """YuNet on onnxruntime. It falls back to the CPU when the GPU session pool does."""

    def __init__(self, path: Path, device: Device) -> None:
        graph = CachedGraph(GRAPH_FILE, partial(_build_graph, path))
        self._cpu_session = graph.open()
        self._gpu_pool = GpuSessionPool(lambda: graph, device)
        if self._gpu_pool:  # a smoke test, so that a faulty device fails at load time
            self.detect(np.zeros((*GPU_TILE_SHAPE_PX, 3), np.uint8), 0.5)

    def detect_batch(self, images: Sequence[Array], threshold: float) -> list[Array]:
        if self._gpu_pool and (per_image := self._detect_on_gpu(images, threshold)):
            return per_image
        return [self._detect_on_cpu(image, threshold) for image in images]

    def _detect_on_cpu(self, image: Array, threshold: float) -> Array:
        padded = _pad_image(image)
        ((output,),) = self._cpu_session.run(None, {"picture": _to_input_tensor(padded[None])})
        return _decode_output(output, _build_anchors(*padded.shape[:2]), threshold)

    def _detect_on_gpu(self, images: Sequence[Array], threshold: float) -> list[Array] | None:
        per_image = []
        batch_size = GPU_BATCH_SIZE if len(images) > 1 else 1
        for start in range(0, len(images), batch_size):
            chunk = images[start : start + batch_size]
            padded = [_pad_image(image, *GPU_TILE_SHAPE_PX) for image in chunk]
            batch = np.stack(padded + padded[:1] * (batch_size - len(chunk)))
            if not (outputs := self._gpu_pool.run(_to_input_tensor(batch))):
                return None
            anchors = _build_anchors(*batch.shape[1:3])
            per_image += [
                _decode_output(output, anchors, threshold) for output in outputs[0][: len(chunk)]
            ]
        return per_image


class CompiledYuNet(YuNet):
    """The same network as its authors compile it into `yuface`: slower, but needs no download."""

    def __init__(self) -> None:
        import yuface

        warnings.filterwarnings("ignore", "Image size .* is too large", module="yuface")
        self._yuface = yuface

    def detect_batch(self, images: Sequence[Array], threshold: float) -> list[Array]:
        return [self._detect_image(image, threshold) for image in images]

    def _detect_image(self, image: Array, threshold: float) -> Array:
        outputs = self._yuface.detect(_pad_image(image), threshold)
        percent_scores, rectangles, landmarks = (output.astype(np.int16) for output in outputs)
        corners, dimensions = np.hsplit(rectangles, 2)
        scores, roll_angles = percent_scores[:, None] / 100, np.zeros((len(landmarks), 1))
        columns = [corners, corners + dimensions, scores, landmarks, roll_angles]
        return suppress_duplicates(np.hstack(columns).astype(np.float32))


def _build_graph(path: Path) -> bytes:
    from blurguard.detection.yunet_graph import build_yunet_graph  # imports onnx, which is slow

    return build_yunet_graph(path)


def _pad_image(
    image: Array, height_multiple: int = INPUT_MULTIPLE_PX, width_multiple: int = INPUT_MULTIPLE_PX
) -> Array:
    """Return a contiguous copy of `image`, padded with black at the bottom and right."""
    bottom, right = -image.shape[0] % height_multiple, -image.shape[1] % width_multiple
    return cv2.copyMakeBorder(image, 0, bottom, 0, right, cv2.BORDER_CONSTANT)


def _to_input_tensor(batch: Array) -> Array:
    return batch.reshape(len(batch), 1, batch.shape[1], -1)


@lru_cache(maxsize=32)
def _build_anchors(height: int, width: int) -> Array:
    """Return the (column, row, stride) of each anchor, in the order of the network's output."""
    grids = [
        np.mgrid[: height // stride, : width // stride, stride : stride + 1].reshape(3, -1)
        for stride in STRIDES_PX
    ]
    rows, columns, strides = np.hstack(grids)
    return as_float32([columns, rows, strides]).T


def _decode_output(output: Array, anchors: Array, threshold: float) -> Array:
    """Return the detections above `threshold` in `output`, of shape (16, anchor count)."""
    # The score is the geometric mean of two probabilities, so each must exceed `threshold` squared.
    min_logit = log(threshold**2 / (1 - threshold**2))
    candidates = np.flatnonzero(np.minimum(*output[_LOGITS]) > min_logit)
    if not len(candidates):
        return NO_DETECTIONS
    rows, anchors = output[:, candidates].T, anchors[candidates]
    origins, strides = anchors[:, :2], anchors[:, 2:]
    scores = (1 + np.exp(-rows[:, _LOGITS])).prod(axis=1, keepdims=True) ** -0.5
    centers = origins + rows[:, _CENTER_OFFSET]
    radii = np.exp(rows[:, _LOG_DIMENSIONS]) / 2
    landmarks = (rows[:, _LANDMARK_OFFSETS].reshape(-1, 5, 2) + origins[:, None]).reshape(-1, 10)
    columns = [centers - radii, centers + radii, scores / strides, landmarks, np.zeros_like(scores)]
    detections = np.hstack(columns) * strides
    return suppress_duplicates(detections[scores.ravel() > threshold])
