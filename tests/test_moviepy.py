"""The MoviePy effect."""

import numpy as np
import pytest
from helpers import (
    SAMPLE,
    assert_only_subject_visible,
    generate_background,
    measure_detail_retention,
    read_frames,
)
from synthetic_people import load_upper_body_crops, paste_upper_body

from blurguard import Settings


def test_a_trimmed_resized_and_composited_clip_is_redacted(tmp_path):
    from moviepy import ColorClip, CompositeVideoClip, VideoFileClip

    from blurguard.moviepy import BlurGuard

    with VideoFileClip(SAMPLE) as full_clip:
        clip = full_clip.subclipped(0.7, 1.7).resized((640, 360))
        composed = CompositeVideoClip(
            [ColorClip((700, 360), (9, 9, 9), duration=1), clip.with_position((60, 0))]
        )
        redacted = composed.with_effects([BlurGuard()])
        late_frame = redacted.get_frame(0.9)
        assert_only_subject_visible(clip.get_frame(0), redacted.get_frame(0)[:, 60:])
        assert np.array_equal(late_frame, redacted.get_frame(0.9)) and redacted.audio is not None
        redacted.write_videofile(tmp_path / "out.mp4", logger=None, temp_audiofile_path=tmp_path)
        assert_only_subject_visible(clip.get_frame(0), read_frames(tmp_path / "out.mp4")[0][:, 60:])


def test_an_image_clip_stays_redacted_under_later_effects(short_clip):
    from moviepy import ImageClip, vfx

    from blurguard.moviepy import BlurGuard

    image = read_frames(short_clip)[0][..., ::-1]
    clip = ImageClip(image, duration=0.3).with_effects([BlurGuard(), vfx.MirrorX()])
    assert_only_subject_visible(image, clip.get_frame(0.1)[:, ::-1])


@pytest.mark.parametrize(("frame_rate", "speed"), [(24, 1), (50, 1), (60, 0.5), (25, 1.7)])
def test_frames_around_a_cut_are_redacted_at_any_frame_rate(frame_rate, speed):
    from moviepy import ImageClip, concatenate_videoclips, vfx

    from blurguard.moviepy import BlurGuard

    shots = {
        x: paste_upper_body(generate_background(x), load_upper_body_crops()[0], x)
        for x in (150, 480, 300)
    }
    clips = [ImageClip(image, duration=0.21).with_fps(10) for image in shots.values()]
    effects = [BlurGuard(Settings(everyone=True)), vfx.MultiplySpeed(speed)]
    concatenated = concatenate_videoclips(clips)
    source_frames = concatenated.with_effects(effects[1:]).iter_frames(frame_rate)
    for before, after in zip(
        source_frames, concatenated.with_effects(effects).iter_frames(frame_rate), strict=True
    ):
        (x,) = (x for x, image in shots.items() if np.array_equal(image, before))
        assert measure_detail_retention(before, after, (x - 14, 138, x + 14, 174)) < 0.2
