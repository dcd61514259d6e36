import pytest

from blurguard.errors import SetupError
from blurguard.runtime.model_store import CALIBRATION_FILE, load_calibration, read_calibration


def test_bundled_calibration_is_cached_and_read_only():
    calibration = load_calibration()
    assert load_calibration() is calibration
    assert all(type(fit["bias"]) is float for fit in vars(calibration).values())
    with pytest.raises(TypeError):
        calibration.face_probability["bias"] = 0


def test_user_model_directory_is_not_searched(tmp_path, monkeypatch):
    expected = load_calibration()
    (tmp_path / CALIBRATION_FILE).write_text("{}")
    monkeypatch.setenv("BLURGUARD_MODELS", str(tmp_path))
    load_calibration.cache_clear()
    assert load_calibration() == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"format": 2, "fits": {}}', "has format 2; expected 1"),
        ('{"format": 1, "fits": {}}', "face_probability"),
        ('{"format": 1, "fits": {"face_probability": {"bias": "low"}}}', "low"),
        ('{"format": 1', "not a valid calibration file"),
        ("[]", "not a valid calibration file"),
    ],
)
def test_invalid_file_is_named_in_the_error(tmp_path, content, message):
    path = tmp_path / CALIBRATION_FILE
    path.write_text(content)
    with pytest.raises(SetupError, match=message) as raised:
        read_calibration(path)
    assert str(path) in str(raised.value)
