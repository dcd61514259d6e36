"""The DINOv2 context encoder."""

import numpy as np
import pytest
from synthetic_people import load_sample_image

from blurguard import Settings
from blurguard.features.dinov2 import GRAPH_FILE, Dinov2Encoder, resize_to_patch_grid


@pytest.mark.parametrize("shape", [(8, 2000), (2000, 8), (30, 20), (4000, 3000)])
def test_any_image_is_resized_to_a_bounded_grid_of_whole_patches(shape):
    height, width = resize_to_patch_grid(np.zeros((*shape, 3), np.uint8)).shape[:2]
    assert height % 14 == width % 14 == 0 and 0 < height * width <= 360 * 14**2


def test_corrupt_cached_graph_is_rebuilt(context_encoder, tmp_path, monkeypatch):
    image = resize_to_patch_grid(np.ascontiguousarray(load_sample_image()[..., ::-1]))
    boxes = np.array([[100.0, 40, 140, 90]])
    expected = context_encoder.extract_context_features(image, boxes)
    monkeypatch.setenv("BLURGUARD_CACHE", str(tmp_path))
    (tmp_path / GRAPH_FILE).write_bytes(b"truncated")
    new_encoder = Dinov2Encoder(Settings().models, "cpu")
    assert np.array_equal(new_encoder.extract_context_features(image, boxes), expected)
    assert (tmp_path / GRAPH_FILE).stat().st_size > 10**7
