"""A write that the file system cuts short is reported as such, and not as a damaged source."""

import errno
import os
from contextlib import contextmanager

import numpy as np
import pytest
from helpers import generate_background
from PIL import Image

from blurguard.errors import OutputError
from blurguard.media.auxiliary_video import write_matte, write_preview
from blurguard.media.encoder_selection import EncodeOptions
from blurguard.media.formats import MUXER_CODECS
from blurguard.media.images import ContactSheetTile, encode_image, write_contact_sheet
from blurguard.media.photo import Photo
from blurguard.media.video import Video
from blurguard.media.writer import VideoJob, write_video
from blurguard.progress import discard_progress
from blurguard.utils.filesystem import write_atomically

resource = pytest.importorskip("resource")

SIZE_PX = (80, 80)
FRAME_COUNT = 5


@contextmanager
def limit_file_size(max_bytes):
    """Make writes past `max_bytes` short and then fail, as they do on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.fixture
def assert_short_writes_fail(tmp_path):
    def check(write):
        complete_path, path = tmp_path / "complete", tmp_path / "incomplete"
        write(complete_path)
        size_bytes = complete_path.stat().st_size
        for max_bytes in (size_bytes // 2, size_bytes - 1):
            with (
                pytest.raises(OutputError, match=f"be written: {os.strerror(errno.EFBIG)}"),
                limit_file_size(max_bytes),
                write_atomically(path) as partial_path,
            ):
                write(partial_path)
            assert not path.exists()

    return check


@pytest.fixture
def image():
    return Image.fromarray(generate_background(0, SIZE_PX))


@pytest.fixture
def video(write_clip):
    return Video(write_clip("a.mp4", seconds=FRAME_COUNT / 25, size="80x80", audio=False))


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP", "HEIF"])
def test_photo(assert_short_writes_fail, image, tmp_path, image_format):
    image.save(tmp_path / "a.png")
    photo = Photo(tmp_path / "a.png")
    assert_short_writes_fail(lambda path: photo.write(path, image_format, iter, "high"))


def test_contact_sheet(assert_short_writes_fail, image):
    tiles = [ContactSheetTile(encode_image(image, "JPEG"), ["a.mp4"], highlighted=False)]
    assert_short_writes_fail(lambda path: write_contact_sheet(tiles, path))


@pytest.mark.parametrize("muxer", MUXER_CODECS)
def test_video(assert_short_writes_fail, video, muxer):
    job = VideoJob(video, FRAME_COUNT, lambda frames: frames, lambda *_: False, discard_progress)
    options = EncodeOptions("auto", "high", None, reencode=False)
    assert_short_writes_fail(lambda path: write_video(job, path, muxer, options))


@pytest.mark.parametrize("muxer", ["mov", "mp4", "matroska"])
def test_matte(assert_short_writes_fail, video, muxer):
    mattes = [(frame.pts, np.zeros(SIZE_PX, np.uint8)) for frame in video.iter_frames()]
    assert_short_writes_fail(lambda path: write_matte(video, path, muxer, mattes, discard_progress))


def test_preview(assert_short_writes_fail, video):
    assert_short_writes_fail(lambda path: write_preview(video, path, 0, discard_progress))
