"""Composite a subject with a known mask over crowds, and measure how much of her is redacted.

    python benchmarks/silhouette.py ../shared

Each composite is analyzed and the subject is then kept, so that only occlusion handling is scored.
"""

import sys
from collections.abc import Iterator
from fractions import Fraction
from itertools import islice
from pathlib import Path

import cv2
import numpy as np
import skimage.data

from blurguard import Plan, Settings
from blurguard.media.frame import ArrayFrame
from blurguard.media.source import open_media
from blurguard.pipeline.analyze import analyze_media
from blurguard.pipeline.render_options import create_renderer
from blurguard.plan.timeline import Timeline
from blurguard.utils.geometry import compute_iou

sys.path.insert(0, str(Path(__file__).parents[1] / "samples"))
from make_sample import composite_sprite, extract_sprite, scale_sprite

CROWD_CLIPS = ("opera-house-walkway", "market-crowd-walk", "bar-crowd", "high-street-profiles")
FRAME_SIZE_PX = (960, 540)
FRAME_COUNT = 90
MAX_UNCHANGED_LEVELS = 14
SUBJECT_FIRST_BOX = np.array([406, 210, 493, 317])


class CompositeSource:
    """A `MediaSource` of the subject over the video at `crowd_path`, with her mask per frame."""

    size = FRAME_SIZE_PX
    pixel_aspect = 1.0
    time_base = Fraction(1, 30)
    duration_seconds = FRAME_COUNT / 30

    def __init__(self, crowd_path: Path) -> None:
        self.images, self.subject_masks = [], []
        sprite = scale_sprite(extract_sprite(skimage.data.astronaut())[:415], 1)
        white_sprite = np.dstack([np.ones_like(sprite[..., :3]), sprite[..., 3]])
        for index, frame in enumerate(islice(open_media(crowd_path).iter_frames(), FRAME_COUNT)):
            rgb = np.float32(frame.to_bgr(FRAME_SIZE_PX)[..., ::-1]) / 255
            matte = np.zeros_like(rgb)
            position = 480 + 40 * np.sin(index / 14), 560
            composite_sprite(rgb, sprite, *position)
            composite_sprite(matte, white_sprite, *position)
            self.images.append(np.uint8(rgb * 255 + 0.5))
            self.subject_masks.append(matte[..., 0] > 0.95)

    def iter_frames(self, seek_pts: int | None = None) -> Iterator[ArrayFrame]:
        yield from (ArrayFrame(pts, image.copy()) for pts, image in enumerate(self.images))


def find_subject_id(plan: Plan) -> int:
    faces = Timeline(plan.people).query(0)
    return max(faces, key=lambda face: compute_iou(np.array(face.box), SUBJECT_FIRST_BOX)).person.id


def main(shared_directory: Path) -> None:
    settings = Settings(everyone=True, models=shared_directory / "models")
    total_changed_px = total_subject_px = 0
    for name in CROWD_CLIPS:
        media = CompositeSource(shared_directory / "footage" / f"{name}.mp4")
        plan = analyze_media(media, Path(), "", settings)
        plan.keep(find_subject_id(plan))
        frames = create_renderer(media, plan, settings)(media.iter_frames())
        changed_px = subject_px = 0
        for frame, image, mask in zip(frames, media.images, media.subject_masks, strict=True):
            is_changed = cv2.absdiff(frame.pixels, image).max(axis=2) > MAX_UNCHANGED_LEVELS
            changed_px += is_changed[mask].sum()
            subject_px += mask.sum()
        print(f"{name:24}{changed_px / subject_px:.2%}")
        total_changed_px += changed_px
        total_subject_px += subject_px
    print(f"{'all':24}{total_changed_px / total_subject_px:.2%}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
