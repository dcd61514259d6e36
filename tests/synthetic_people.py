"""Synthetic clips made of real faces from the sample video, and synthetic face tracks."""

from contextlib import closing
from functools import cache
from itertools import islice

import cv2
import numpy as np
from helpers import SAMPLE, ArraySource

from blurguard.features.descriptor import ATTRIBUTE_NAMES, COLOR_BIN_COUNT
from blurguard.media.source import open_media
from blurguard.pipeline.analyze import analyze_media
from blurguard.pipeline.render_options import create_renderer
from blurguard.tracking.scan import Scan
from blurguard.tracking.tracks import FaceTrack

SECONDS_PER_PTS = 0.1


def read_frame(path, index):
    """Return frame `index` as an upright (H, W, 3) BGR array, decoding no further than that."""
    media = open_media(path)
    with closing(media.iter_frames()) as frames:
        return next(islice(frames, index, None)).to_bgr(media.size)


@cache
def load_sample_image():
    """Return a frame of the sample with the subject and passers-by, as RGB. Do not modify it."""
    return read_frame(SAMPLE, 27)[..., ::-1]


@cache
def load_upper_body_crops():
    """Return (120, 80, 3) RGB crops of the subject and a passer-by, with aligned faces."""
    image = load_sample_image()
    crops = image[70:470, 215:485], image[268:408, 45:140]
    return [cv2.resize(crop, (80, 120), interpolation=cv2.INTER_AREA) for crop in crops]


def paste_upper_body(background, crop, x, y=120):
    """Return a copy of `background` with `crop` centered on column `x`, from row `y` down."""
    padded = np.pad(background, ((0, 0), (200, 200), (0, 0)))
    left = int(np.clip(x - 40, -200, 700)) + 200
    padded[y : y + 120, left : left + 80] = crop
    return padded[:, 200:-200]


def render_arrays(media, plan, settings):
    """Return the rendered RGB frames of the `ArraySource` `media`, and the renderer's notices."""
    with closing(create_renderer(media, plan, settings)) as renderer:
        return [frame.pixels for frame in renderer(media.iter_frames())], renderer.notices


def analyze_and_render(arrays, settings, frame_rate=30):
    """Return the plan for the RGB frames `arrays`, and the rendered frames."""
    media = ArraySource(arrays, frame_rate)
    plan = analyze_media(media, SAMPLE, "", settings)
    return plan, render_arrays(media, plan, settings)[0]


def make_track(start, stop, x=300, color_bin=0, **fields):
    """Return a stationary `FaceTrack` over pts `start` to `stop`, exclusive.

    Tracks with the same `color_bin` have equal color histograms, and others have disjoint ones.
    """
    count = stop - start
    histograms = np.zeros((3, 2, COLOR_BIN_COUNT), np.float16)
    histograms[..., color_bin] = 1
    boxes = np.tile([x, 100.0, x + 60, 180], (count, 1))
    scores, attributes = np.full(count, 0.9), np.zeros((1, len(ATTRIBUTE_NAMES)))
    pts, residual_flow = np.arange(start, stop), np.zeros(count)
    return FaceTrack(pts, boxes, scores, residual_flow, attributes, histograms, 1, **fields)


def make_scan(*tracks, cuts=(), sample_count=200):
    """Return a 640 x 360 `Scan` of `tracks` with a static camera, and one sample per pts."""
    pts, cut_pts = np.arange(sample_count), np.array(cuts, int)
    camera_motion = np.tile(np.eye(2, 3), (sample_count, 1, 1))
    return Scan((640, 360), SECONDS_PER_PTS, sample_count, pts, camera_motion, cut_pts, [*tracks])
