"""Context features from DINOv2, which encodes each face together with the frame around it.

The constants here are not configurable, because the trained models depend on them.
"""

from functools import cache, partial
from pathlib import Path

import cv2
import numpy as np

from blurguard.errors import SetupError
from blurguard.media.frame import downscale
from blurguard.progress import FractionCallback, discard_progress
from blurguard.runtime.model_store import HubModel, locate_hub_model
from blurguard.runtime.sessions import CachedGraph, GpuSessionPool
from blurguard.settings import Device
from blurguard.utils.geometry import (
    Array,
    Size,
    as_float32,
    compute_box_dimensions,
    compute_box_scale,
    compute_box_sizes,
    compute_centers,
    get_image_size,
    scale_size,
)
from blurguard.utils.threads import cache_with_lock

DINOV2 = HubModel(
    "facebook/dinov2-small",
    "ed25f3a31f01632728cabb09d1542f84ab7b0056",
    "model.safetensors",
    "ae1e99fcefd534ed978cdeb8326f08030c96e28b7a81ffcbc98a857c84d14be1",
)
GRAPH_FILE = "dinov2-small-2.onnx"
GPU_GRAPH_FILE = "dinov2-small-2-float.onnx"  # GPU providers lack the quantized operators

PATCH_SIZE_PX = 14
TOKEN_WIDTH = 384
HEAD_COUNT = 6
BLOCK_COUNT = 12

# The columns of the context features. The face token and the body token come first, then each
# attention head's log attention to the face and to the body.
FACE_TOKEN_COLUMNS = slice(0, TOKEN_WIDTH)
TOKEN_COLUMNS = slice(0, 2 * TOKEN_WIDTH)
CONTEXT_FEATURE_COUNT = 2 * TOKEN_WIDTH + 2 * BLOCK_COUNT * HEAD_COUNT

TARGET_PATCH_COUNT = 330  # twice as many patches give no more accuracy
MAX_PATCHES_PER_SIDE = 60
# Boxes relative to the face's center.
FACE_REGION_FACE_SIZES = (-0.45, -0.55, 0.45, 0.55)
BODY_REGION_FACE_SIZES = (-1.2, -0.7, 1.2, 6)
ATTENTION_FLOOR = 0.02  # relative to uniform attention


def resize_to_patch_grid(image: Array) -> Array:
    """Return `image` resized to about `TARGET_PATCH_COUNT` whole patches, as the encoder needs."""
    size = get_image_size(image)
    grid_size = scale_size(size, (TARGET_PATCH_COUNT / (size[0] * size[1])) ** 0.5)
    width, height = (PATCH_SIZE_PX * min(count, MAX_PATCHES_PER_SIDE) for count in grid_size)
    if size[0] > 2 * width:
        image = downscale(image, (2 * width, 2 * height))
    return cv2.resize(image, (width, height), interpolation=cv2.INTER_AREA)


class Dinov2Encoder:
    """DINOv2-small. Thread-safe. It loads on first use, because some media have no faces."""

    def __init__(self, model_directory: Path | None, device: Device) -> None:
        self._gpu_pool = GpuSessionPool(partial(_find_gpu_graph, model_directory), device)
        self.load_session = cache_with_lock(_get_cpu_graph(model_directory).open)

    def extract_context_features(self, image: Array, boxes: Array) -> Array:
        """Return the (N, CONTEXT_FEATURE_COUNT) float16 features of the face `boxes` (N, 4).

        `image` comes from `resize_to_patch_grid`, and `boxes` are in its pixels.
        """
        centers, sizes = np.tile(compute_centers(boxes), 2), compute_box_sizes(boxes)[:, None]
        face_regions = centers + sizes * FACE_REGION_FACE_SIZES
        body_regions = centers + sizes * BODY_REGION_FACE_SIZES
        tokens, attention = self.pool_regions(image, np.concatenate([face_regions, body_regions]))
        columns = np.split(tokens, 2) + np.split(np.log(attention + ATTENTION_FLOOR), 2)
        return np.hstack(columns).astype(np.float16)

    def pool_regions(self, image: Array, regions: Array) -> tuple[Array, Array]:
        """Return the mean token (N, 384) and attention (N, 72) of `regions` (N, 4) in `image`.

        The attention is that of the class token, per head, relative to uniform attention.
        """
        outputs = self._gpu_pool.run(image) or self.load_session().run(None, {"picture": image})
        tokens, attention = outputs
        grid_size = image.shape[1] // PATCH_SIZE_PX, image.shape[0] // PATCH_SIZE_PX
        grid_regions = regions * compute_box_scale(get_image_size(image), grid_size)
        weights = _compute_pooling_weights(grid_regions, grid_size)
        # `@` would wake the BLAS threads.
        pooled_attention = cv2.gemm(weights, attention[:, 1:].T, weights.shape[1], None, 0)
        return cv2.gemm(weights, tokens[1:], 1, None, 0), pooled_attention


_load = cache(Dinov2Encoder)


def load_context_encoder(
    model_directory: Path | None,
    device: Device = "auto",
    on_download: FractionCallback = discard_progress,
) -> Dinov2Encoder | None:
    """Return the shared encoder for `device`, or None if it has no cached graph and no weights.

    The weights come from `model_directory` or the hub. `on_download` receives the progress.
    """
    is_cached = _get_cpu_graph(model_directory).is_cached
    if is_cached or locate_hub_model(DINOV2, model_directory, on_download):
        return _load(model_directory, device)
    return None


def _get_cpu_graph(model_directory: Path | None) -> CachedGraph:
    return CachedGraph(GRAPH_FILE, partial(_build_graph, model_directory, quantized=True))


def _find_gpu_graph(model_directory: Path | None) -> CachedGraph | None:
    graph = CachedGraph(GPU_GRAPH_FILE, partial(_build_graph, model_directory, quantized=False))
    return graph if graph.is_cached or locate_hub_model(DINOV2, model_directory) else None


def _build_graph(model_directory: Path | None, quantized: bool) -> bytes:
    from blurguard.features.dinov2_graph import build_dinov2_graph  # imports onnx, which is slow

    if not (weights_path := locate_hub_model(DINOV2, model_directory)):
        raise SetupError(f"the scene model (DINOv2) is missing: {DINOV2.download_instructions}")
    return build_dinov2_graph(weights_path, quantized)


def _compute_pooling_weights(regions: Array, grid_size: Size) -> Array:
    """Return (N, patch count) weights that average over `regions`, which are given in patches.

    A region counts as at least one patch wide and high.
    """
    radii = np.maximum(compute_box_dimensions(regions), 1) / 2
    starts = np.minimum(compute_centers(regions) - radii, np.subtract(grid_size, 0.5))
    stops = np.maximum(compute_centers(regions) + radii, 0.5)
    x_coverage, y_coverage = (
        (np.minimum(stops[:, [axis]], edges + 1) - np.maximum(starts[:, [axis]], edges)).clip(0, 1)
        for axis, edges in enumerate(map(np.arange, grid_size))
    )
    weights = (y_coverage[:, :, None] * x_coverage[:, None]).reshape(len(regions), -1)
    return as_float32(weights / weights.sum(axis=1, keepdims=True))
