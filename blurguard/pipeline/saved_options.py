"""Each source's saved render options, which apply where `Settings` omits a field."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from blurguard.plan.corrections import SavedRenderSettings, edit_store
from blurguard.settings import Settings
from blurguard.utils.filesystem import is_file

logger = logging.getLogger(__name__)

STYLE_FIELDS = "style", "sticker"
STRICTEST_VALUES = {"cover": "body", "only_subjects": True, "thorough": True}
REDACTION_FIELDS = *STYLE_FIELDS, *STRICTEST_VALUES
SAVED_FIELDS = tuple(SavedRenderSettings.model_fields)


def extract_options(settings: Settings) -> SavedRenderSettings:
    """Return the fields of `settings` that are saved with a source."""
    fields = {name: getattr(settings, name) for name in SAVED_FIELDS}
    fields["sticker"] = settings.sticker and str(settings.sticker)
    return SavedRenderSettings(**fields)


def save_options(sha256: str, settings: Settings) -> None:
    """Save the options in `settings` for source `sha256`, even those that hide less than before."""
    with edit_store(sha256) as store:
        store.look = extract_options(settings)


def apply_saved_options(
    settings: Settings, saved: SavedRenderSettings | None, names: Sequence[str] = REDACTION_FIELDS
) -> Settings:
    """Return `settings` with the `saved` value of each field in `names` that it omits."""
    values = {
        name: value for name, value in saved or () if name in names and settings.is_omitted(name)
    }
    if values.get("sticker") and not is_file(Path(values["sticker"])):
        logger.info("using the built-in sticker: the saved %s is missing", values["sticker"])
        values["sticker"] = None
    return replace(settings, **values)


def omit_options(settings: Settings, names: Sequence[str]) -> Settings:
    """Return `settings` as if the fields in `names` had not been passed."""
    defaults: dict[str, Any] = {name: getattr(Settings, name) for name in names}
    omitted_fields = [*names, *filter(settings.is_omitted, SAVED_FIELDS)]
    return replace(settings, **defaults, omitted_fields=omitted_fields)


def omit_weaker_options(
    settings: Settings, previous: SavedRenderSettings | None, saved: SavedRenderSettings | None
) -> Settings:
    """Return `settings` without the fields that became stricter from `previous` to `saved`."""
    names = [
        name
        for name, strictest in STRICTEST_VALUES.items()
        if getattr(saved, name, None) == strictest != getattr(previous, name, None)
    ]
    return omit_options(settings, names)


def merge_rendered_options(
    saved: SavedRenderSettings | None, previous: SavedRenderSettings | None, settings: Settings
) -> SavedRenderSettings:
    """Return `saved` with the options that a render with `settings` changed from `previous`.

    An option that hides less than the saved one applies to that render alone.
    """
    saved, previous = saved or SavedRenderSettings(), previous or SavedRenderSettings()
    rendered = dict(extract_options(settings))
    names = {name for name, value in previous if rendered[name] != value}
    if names & {*STYLE_FIELDS}:
        names |= {*STYLE_FIELDS}
    names -= {name for name, strictest in STRICTEST_VALUES.items() if rendered[name] != strictest}
    return saved.model_copy(update={name: rendered[name] for name in names})


def list_saved_option_notices(requested: Settings, applied: Settings) -> list[str]:
    """Return a notice that names the saved options by which `applied` differs from `requested`."""
    flags = [
        f"--{name.replace('_', '-')}" + ("" if value is True else f" {value}")
        for name in REDACTION_FIELDS
        if (value := getattr(applied, name)) != getattr(requested, name)
    ]
    return [f"using the options saved with it: {' '.join(flags)}"] if flags else []
