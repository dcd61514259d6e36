import numpy as np
import pytest

from blurguard.segmentation.roi import blend_plane, quantize_alpha


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_blend_is_exact_where_transparent_or_opaque(dtype):
    weight = quantize_alpha(np.tile([0, 0.5, 1], (8, 1)), np.dtype(dtype))
    foreground, background = np.full_like(weight, 200), np.full_like(weight, 100)
    assert (blend_plane(foreground, background, weight, ~weight) == (100, 150, 200)).all()
