"""All use of MediaPipe, whose pinned release constrains the Python, numpy and OpenCV versions."""

import importlib.util
import os
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import cv2
import numpy as np

from blurguard.detection.detections import DETECTION_WIDTH
from blurguard.media.frame import downscale
from blurguard.utils.geometry import Array, scale_size
from blurguard.utils.threads import cache_with_lock

# Twice the network's input size, to which MediaPipe itself downscales without antialiasing.
MAX_INPUT_SIDE_PX = 384
# The edges of YuNet's box, which includes the forehead, relative to MediaPipe's box.
BOX_LEFT_FRACTION = 0.06
BOX_RIGHT_FRACTION = 0.94
FOREHEAD_FRACTION = 0.17
# Two eyes, the nose, and the mouth's center in place of both of its corners.
LANDMARK_KEYPOINT_INDEXES = (0, 1, 2, 3, 3)
# MediaPipe passes each graph through protobuf, which drops the options whose type is not loaded.
CALCULATOR_OPTION_TYPES = {
    "calculators.core": ("constant_side_packet", "gate", "split_vector"),
    "calculators.image": ("warp_affine",),
    "calculators.tensor": (
        "image_to_tensor",
        "inference",
        "tensors_to_detections",
        "tensors_to_landmarks",
        "tensors_to_segmentation",
    ),
    "calculators.tflite": ("ssd_anchors",),
    "calculators.util": ("local_file_contents", "non_max_suppression", "thresholding"),
}
# MediaPipe's pose graph first detects a person. This one takes the whole image as the ROI instead.
POSE_SEGMENTATION_GRAPH = """
input_stream: "image"
output_stream: "segmentation_mask"
input_stream: "roi"
node {
  calculator: "PoseLandmarkByRoiCpu"
  input_stream: "IMAGE:image"
  input_stream: "ROI:roi"
  input_side_packet: "ENABLE_SEGMENTATION:segment"
  output_stream: "SEGMENTATION_MASK:mask"
}
node {
  calculator: "FromImageCalculator"
  input_stream: "IMAGE:mask"
  output_stream: "IMAGE_CPU:segmentation_mask"
}
"""

_stderr_lock = threading.Lock()


def _import_solution_base() -> Any:
    """Return MediaPipe's graph runner class, without running the package's `__init__`.

    That imports matplotlib, which adds 1.4 s to every command: 3.2 s against 1.8 s on a short clip.
    """
    spec = None if "mediapipe" in sys.modules else importlib.util.find_spec("mediapipe")
    if spec and spec.loader:
        package, loader = importlib.util.module_from_spec(spec), spec.loader

        def finish_import(name: str) -> Any:
            """Run the skipped `__init__` when the host program uses MediaPipe too."""
            if name not in ("solutions", "tasks", "__version__") and not name[0].isupper():
                raise AttributeError(name)
            del vars(package)["__getattr__"]
            loader.exec_module(package)
            return getattr(package, name)

        vars(package)["__getattr__"] = finish_import
        sys.modules["mediapipe"] = package
    # MediaPipe calls a method that is deprecated in the only protobuf version that it allows.
    warnings.filterwarnings("ignore", module="google.protobuf.symbol_database")
    calculator_modules = [
        f"{subpackage}.{name}_calculator"
        for subpackage, names in CALCULATOR_OPTION_TYPES.items()
        for name in names
    ]
    for module in (
        *calculator_modules,
        "framework.tool.switch_container",
        "modules.face_detection.face_detection",
    ):
        importlib.import_module(f"mediapipe.{module}_pb2")
    return importlib.import_module("mediapipe.python.solution_base").SolutionBase


@contextmanager
def _suppress_native_stderr() -> Iterator[None]:
    """Redirect file descriptor 2, because no setting disables MediaPipe's C++ start-up log."""
    with _stderr_lock, open(os.devnull, "w") as null_file:  # noqa: PTH123
        saved_descriptor = os.dup(2)
        os.dup2(null_file.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(saved_descriptor, 2)
            os.close(saved_descriptor)


class _Graph:
    """A thread-safe graph with one output, from a bundled `binary_path` or from `config_text`."""

    def __init__(
        self,
        output_name: str,
        binary_path: str | None = None,
        config_text: str = "",
        **options: Any,
    ) -> None:
        self._output_name = output_name
        self._lock = threading.Lock()
        self._constant_inputs: dict[str, Any] = {}
        with _suppress_native_stderr():
            solution_base = _import_solution_base()
            if binary_path:
                options["binary_graph_path"] = f"mediapipe/modules/{binary_path}"
            else:
                from google.protobuf.text_format import Parse
                from mediapipe.framework.calculator_pb2 import CalculatorGraphConfig
                from mediapipe.framework.formats.rect_pb2 import NormalizedRect

                options["graph_config"] = Parse(config_text, CalculatorGraphConfig())
                self._constant_inputs["roi"] = NormalizedRect(
                    x_center=0.5, y_center=0.5, width=1, height=1
                )
            self._graph = solution_base(outputs=[output_name], **options)
            self.run(np.zeros((32, 32, 3), np.uint8))  # the models load, and log, on first use

    def run(self, image: Array) -> Any:
        """Return the graph's output for the BGR `image`, or None if there is none."""
        rgb = cv2.cvtColor(image, cv2.COLOR_BGR2RGB)
        with self._lock:
            outputs = self._graph.process({"image": rgb, **self._constant_inputs})
        # The outputs are attributes of a new class, which only the garbage collector frees.
        output = getattr(outputs, self._output_name)
        delattr(outputs, self._output_name)
        return output


class MediaPipeFaceDetector:
    """MediaPipe's full-range face detector: high precision, but no recall on small faces."""

    def __init__(self) -> None:
        self._graph = _Graph("detections", "face_detection/face_detection_full_range_cpu.binarypb")

    def detect(self, image: Array) -> Array:
        """Return the (N, 16) detections in the BGR `image`, with boxes in YuNet's convention."""
        height, width = image.shape[:2]
        scale = min(MAX_INPUT_SIDE_PX / max(width, height), 1)
        rows = []
        for face in self._graph.run(downscale(image, scale_size((width, height), scale))) or ():
            box = face.location_data.relative_bounding_box
            x, y, w, h = box.xmin * width, box.ymin * height, box.width * width, box.height * height
            left, right = x + BOX_LEFT_FRACTION * w, x + BOX_RIGHT_FRACTION * w
            keypoints = face.location_data.relative_keypoints
            points = [keypoints[index] for index in LANDMARK_KEYPOINT_INDEXES]
            landmarks = [value for point in points for value in (point.x * width, point.y * height)]
            top = y - FOREHEAD_FRACTION * h
            rows.append([left, top, right, y + h, face.score[0], *landmarks, 0])
        return np.array(rows, np.float32).reshape(-1, DETECTION_WIDTH)


class MediaPipeSegmenter:
    """MediaPipe's selfie and pose segmentation. Masks are (height, width) probabilities."""

    def __init__(self) -> None:
        self._selfie_graph = _Graph(
            "segmentation_mask",
            "selfie_segmentation/selfie_segmentation_cpu.binarypb",
            side_inputs={"model_selection": 0},
        )
        self._pose_graph = _Graph(
            "segmentation_mask", config_text=POSE_SEGMENTATION_GRAPH, side_inputs={"segment": True}
        )

    def segment_people(self, image: Array) -> Array:
        """Return one mask of all people in the BGR `image`."""
        return np.array(self._selfie_graph.run(image))

    def segment_centered_person(self, image: Array) -> Array | None:
        """Return the mask of the person whose hips are centered in the square `image`, or None."""
        mask = self._pose_graph.run(image)
        return None if mask is None else np.array(mask)


# Each loads on first use, so other threads proceed meanwhile and some commands never load it.
get_mediapipe_detector = cache_with_lock(MediaPipeFaceDetector)
get_mediapipe_segmenter = cache_with_lock(MediaPipeSegmenter)
