"""The two orientation transforms agree."""

import numpy as np
import pytest

from blurguard.media.frame import Orientation


@pytest.mark.parametrize("seed", range(12))
def test_upright_view_equals_upright_copy(seed):
    orientation = Orientation(*(bool(seed >> bit & 1) for bit in range(3)))
    stored = np.random.default_rng(seed).integers(0, 255, (4, 6, 3), np.uint8)
    assert np.array_equal(orientation.get_upright_view(stored), orientation.copy_upright(stored))
    assert orientation.copy_upright(stored).shape[1::-1] == orientation.rotate_size((6, 4))
