import numpy as np
import pytest
from helpers import generate_background

from blurguard.segmentation.person_masks import PersonSegmentation


@pytest.mark.parametrize("x", [-200, -98, 728, 900])
def test_off_screen_person_has_a_negligible_mask(x):
    segmentation = PersonSegmentation(generate_background(0), np.array([x - 10, 100, x + 10, 120]))
    assert segmentation.build_dilated_mask(with_pose=True).area < 2
    assert segmentation.build_tight_mask().area < 2
