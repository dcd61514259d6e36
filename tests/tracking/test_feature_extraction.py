"""The inference budget of `FeatureSampler`."""

import numpy as np
from helpers import ArraySource, generate_background
from synthetic_people import load_upper_body_crops, paste_upper_body

from blurguard import Settings
from blurguard.detection.detector import load_face_detector
from blurguard.features.dinov2 import CONTEXT_FEATURE_COUNT
from blurguard.tracking.config import FeatureExtractionConfig, ModelBundle
from blurguard.tracking.scan import scan_video


class CountingEncoder:
    """A fake encoder. The schedule does not depend on the features."""

    def __init__(self):
        self.calls = []

    def extract_context_features(self, image, boxes):
        self.calls.append(boxes)
        return np.zeros((len(boxes), CONTEXT_FEATURE_COUNT), np.float16)


def count_inferences(frames):
    encoder = CountingEncoder()
    models = ModelBundle(load_face_detector(Settings().models), encoder)
    inference_count = scan_video(ArraySource(frames, 10), models).inference_count
    assert inference_count == len(encoder.calls)
    return inference_count


def test_inferences_run_only_for_undecided_faces_and_stay_within_the_budget():
    background, crop = generate_background(0), load_upper_body_crops()[0]
    assert count_inferences([background] * 20) == 0
    assert 2 <= count_inferences([paste_upper_body(background, crop, 320)] * 100) <= 5

    new_faces = [paste_upper_body(background, crop, 60 + n // 5 * 230 % 520) for n in range(100)]
    config = FeatureExtractionConfig()
    ten_second_budget = config.bucket_capacity + config.inferences_per_minute / 6
    assert 4 < count_inferences(new_faces) <= ten_second_budget
