"""Validation and normalization of `Settings`."""

from pathlib import Path

import pytest

from blurguard import Settings
from blurguard.errors import UsageError


def test_fields_are_keyword_only():
    with pytest.raises(TypeError):
        Settings(True)


@pytest.mark.parametrize(("name", "value"), [("style", "smudge"), ("keep_above", 2), ("jobs", -3)])
def test_an_invalid_value_is_named_with_its_field(name, value):
    with pytest.raises(UsageError, match=f"^{name} .*, not '?{value}'?$"):
        Settings(**{name: value})


def test_references_and_the_sticker_are_normalized():
    settings = Settings(keep="me.jpg", sticker="cat.png")
    assert settings.keep == ("me.jpg",)
    assert (settings.style, settings.sticker) == ("sticker", Path("cat.png").absolute())
