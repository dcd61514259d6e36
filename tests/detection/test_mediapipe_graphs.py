"""The MediaPipe wrappers."""

import gc
import subprocess
import sys
import weakref

import numpy as np
from helpers import SAMPLE
from synthetic_people import load_sample_image

from blurguard.detection.mediapipe_graphs import get_mediapipe_segmenter


def test_host_program_can_import_mediapipe_and_gets_the_same_scores():
    script = f"""
import av
from blurguard.detection.mediapipe_graphs import MediaPipeFaceDetector
frame = next(av.open({str(SAMPLE)!r}).decode(video=0))
image = frame.to_ndarray(format="bgr24", width=384, height=216)
scores = MediaPipeFaceDetector().detect(image)[:, 4]
import mediapipe
result = mediapipe.solutions.face_detection.FaceDetection(0.5, 1).process(image[..., ::-1].copy())
assert [round(float(s), 4) for s in scores] == [round(d.score[0], 4) for d in result.detections]
"""
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr


def test_segmentation_mask_is_freed_without_the_garbage_collector():
    graph = get_mediapipe_segmenter()._selfie_graph
    gc.disable()
    try:
        mask_reference = weakref.ref(graph.run(np.ascontiguousarray(load_sample_image())))
        assert mask_reference() is None
    finally:
        gc.enable()
