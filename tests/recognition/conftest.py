import cv2
import pytest
from helpers import SAMPLE, read_frames


@pytest.fixture(scope="session")
def sample_frame():
    """A BGR frame of the sample that shows the subject and all three passers-by."""
    frame = read_frames(SAMPLE)[27].copy()
    frame.flags.writeable = False
    return frame


@pytest.fixture(scope="session")
def photos(sample_frame, tmp_path_factory):
    """Paths of reference photos: the subject, and two passers-by named by their clothes."""
    directory = tmp_path_factory.mktemp("photos")
    crops = {
        "subject": sample_frame[:, 130:560],
        "navy": sample_frame[255:425, 15:175],
        "green": sample_frame[310:425, 740:845],
    }
    for name, crop in crops.items():
        cv2.imwrite(str(directory / f"{name}.png"), crop)
    return {name: directory / f"{name}.png" for name in crops}
