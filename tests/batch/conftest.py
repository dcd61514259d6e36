import shutil
from pathlib import Path

import pytest
from helpers import write_test_pattern


@pytest.fixture(scope="session")
def _tiny_clip(tmp_path_factory):
    path = tmp_path_factory.mktemp("tiny") / "tiny.mp4"
    return write_test_pattern(path, seconds=0.2, size="160x96")


@pytest.fixture
def tiny_clip(_tiny_clip, tmp_path):
    """Five faceless frames at in/tiny.mp4, for tests that do not depend on the analysis."""
    (tmp_path / "in").mkdir()
    return Path(shutil.copy(_tiny_clip, tmp_path / "in"))
