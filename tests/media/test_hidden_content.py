"""Content that a player does not show is searched for faces, or dropped."""

import struct

import av
import numpy as np
import pytest
from helpers import (
    PASSER_BY_BOXES,
    build_empty_plan,
    build_region_plan,
    compute_psnr,
    measure_detail_retention,
    read_audio,
    read_frames,
    read_raw_frames,
    run_ffmpeg,
)
from PIL import Image

import blurguard
from blurguard.media.bitstream import isobmff

EACH_PLAN = pytest.mark.parametrize("build_plan", [build_empty_plan, build_region_plan])


def decode_uncropped_frame(path):
    with av.open(str(path)) as container:
        decoder = container.streams.video[0].codec_context
        decoder.options = {"apply_cropping": "0"}
        assert "frame_cropping" not in decoder.coded_side_data
        return next(container.decode(video=0))


@pytest.mark.parametrize(("codec", "encoder"), [("h264", "libx264"), ("hevc", "libx265")])
def test_pixels_cropped_by_the_bitstream_are_dropped(write_silent_clip, codec, encoder):
    crop_options = "-bsf:v", f"{codec}_metadata=crop_top=84", "-x265-params", "log-level=none"
    result = blurguard.render(
        build_empty_plan(write_silent_clip("a.mp4", "-c:v", encoder, *crop_options, seconds=0.4))
    )
    assert decode_uncropped_frame(result.output).height == 96
    assert "picture that the file crops away" in result.dropped


@EACH_PLAN
def test_pixels_outside_the_clean_aperture_are_dropped(write_silent_clip, build_plan):
    source = write_silent_clip("a.mov", "-metadata:s:v", f"title={'-' * 50}", seconds=0.4)
    before = read_frames(source)[0]
    aperture = isobmff.build_box(b"clap", struct.pack(">8i", 192, 1, 128, 1, 64, 1, 26, 1))
    isobmff.insert_track_boxes(source, b"", [aperture])
    output = blurguard.render(build_plan(source)).output
    frame = decode_uncropped_frame(output)
    assert (frame.width, frame.height) == (192, 128)
    assert compute_psnr(before[52:, 128:][:, 150:], read_frames(output)[0][:, 150:]) > 30


@pytest.fixture
def rgb_image(short_clip):
    return read_frames(short_clip)[0][..., ::-1]


def test_faces_drawn_in_the_alpha_channel_are_hidden(rgb_image, tmp_path):
    drawn_alpha = 255 - np.array(Image.fromarray(rgb_image).convert("L"))
    Image.fromarray(np.dstack([np.zeros_like(rgb_image), drawn_alpha])).save(tmp_path / "a.png")
    (result,) = blurguard.process(tmp_path / "a.png", None, blurguard.Settings(everyone=True))
    after = np.array(Image.open(result.output))[..., 3:]
    assert (
        max(measure_detail_retention(drawn_alpha[..., None], after, box) for box in PASSER_BY_BOXES)
        < 0.2
    )


@pytest.mark.parametrize("suffix", [".png", ".mov"])
def test_transparent_pixels_and_masked_alpha_keep_no_detail(rgb_image, tmp_path, suffix):
    alpha = np.array(Image.fromarray(rgb_image).convert("L")) // 2 + 100
    alpha[:, 320:] = 0
    Image.fromarray(np.dstack([rgb_image, alpha])).save(source := tmp_path / "a.png")
    if suffix == ".mov":
        codec_options = "-c:v", "prores_ks", "-pix_fmt", "yuva444p10le"
        source = run_ffmpeg("-i", source, *codec_options, tmp_path / "a.mov")
    output = blurguard.render(build_region_plan(source, box=PASSER_BY_BOXES[0])).output
    after = np.array(Image.open(run_ffmpeg("-i", output, "-pix_fmt", "rgba", tmp_path / "b.png")))
    x1, y1, x2, y2 = PASSER_BY_BOXES[0]
    assert np.ptp(after[y1:y2, x1:x2, 3]) <= 1
    assert np.ptp(after[:, 330:, :3], (0, 1)).max() <= 4
    assert np.abs(np.int16(after[:150, :, 3]) - alpha[:150]).max() <= 1


def trim_edit_lists(path, seconds):
    """Cut every edit list in `path` to `seconds`, as trimming on a phone does."""
    data, offset = bytearray(path.read_bytes()), 0
    while (offset := data.find(b"elst", offset + 1)) > 0:
        data[offset + 12 : offset + 16] = round(seconds * 1000).to_bytes(4)
    path.write_bytes(data)
    return path


EACH_WRITE_MODE = pytest.mark.parametrize(
    "build_plan",
    [build_empty_plan, build_region_plan, lambda path: build_region_plan(path, 0, 0.2)],
    ids=["copied", "encoded", "spliced"],
)


@EACH_WRITE_MODE
def test_content_hidden_by_an_edit_list_is_dropped(write_clip, tmp_path, build_plan):
    untrimmed = write_clip("whole.mp4", "-g", 25, seconds=6)
    source = trim_edit_lists(
        run_ffmpeg("-ss", 0.6, "-i", untrimmed, "-c", "copy", tmp_path / "a.mp4"), 3
    )
    result = blurguard.render(build_plan(source))
    with av.open(str(result.output), options={"ignore_editlist": "1"}) as container:
        assert container.streams.video[0].frames == len(read_raw_frames(source)) == 75
        assert container.streams.audio[0].frames <= 3 * 44100 / 1024 + 3
    before, after = read_audio(source), read_audio(result.output)
    assert after.shape == before.shape
    assert np.allclose(before, after, atol=0.01)
    assert "picture that an edit list hides" in result.dropped
