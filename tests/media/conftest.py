"""Test clips, each encoded once per session."""

import shutil
from functools import cache, partial
from pathlib import Path

import pytest
from helpers import write_test_pattern


@pytest.fixture(scope="session")
def _encode_clip(tmp_path_factory):
    @cache
    def encode(name, *options, **keywords):
        path = tmp_path_factory.mktemp("clip") / name
        # The default AAC coder takes longer on a sine wave than the video encoder does.
        return write_test_pattern(path, "-aac_coder", "fast", *options, **keywords)

    return encode


@pytest.fixture
def write_clip(_encode_clip, tmp_path):
    """Return `write_test_pattern` for a file `name` in `tmp_path`. The test may modify its copy."""

    def write(name, *options, **keywords):
        return Path(shutil.copy(_encode_clip(name, *options, **keywords), tmp_path))

    return write


@pytest.fixture
def write_silent_clip(write_clip):
    """Return `write_clip` for a short clip without audio."""
    return partial(write_clip, seconds=0.3, audio=False)
