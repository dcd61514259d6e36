"""The public `Settings`, and the types of its choices."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import InitVar, dataclass, fields
from numbers import Integral, Real
from pathlib import Path
from typing import Any, Literal, Self, get_args

from blurguard.errors import UsageError

Style = Literal["blur", "pixelate", "solid", "sticker", "inpaint"]
Cover = Literal["head", "body"]
Codec = Literal["auto", "h264", "hevc", "vp9", "prores"]
Quality = Literal["small", "high", "master"]
Device = Literal["auto", "cpu", "cuda", "coreml", "directml"]
HardwareBackend = Literal["nvenc", "qsv", "amf", "videotoolbox"]
PathLike = str | os.PathLike[str]


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Options for analysis and rendering. docs/usage.md describes each field as a CLI option.

    An invalid value raises `UsageError`.
    """

    # Who is hidden
    everyone: bool = False
    keep: Sequence[PathLike] = ()
    hide: Sequence[PathLike] = ()
    keep_above: float = 0.5
    thorough: bool = False
    # Redaction
    style: Style = "blur"
    cover: Cover = "head"
    sticker: PathLike | None = None
    only_subjects: bool = False
    # Encoding
    codec: Codec = "auto"
    quality: Quality = "high"
    hardware_encoder: HardwareBackend | None = None
    reencode: bool = False
    # Execution
    overwrite: bool = False
    models: Path | None = None
    device: Device = "auto"
    jobs: int | None = None
    scheduler: str | None = None
    # The fields that were not passed, for which a source's saved options may apply. As an
    # `InitVar` it is no option, but `dataclasses.replace`, which passes every field, preserves it.
    omitted_fields: InitVar[Sequence[str]] = ()

    def __new__(cls, **values: Any) -> Self:
        settings = super().__new__(cls)
        vars(settings)["_passed_fields"] = set(values)
        return settings

    def __post_init__(self, omitted_fields: Sequence[str]) -> None:
        self._validate()
        self._normalize()
        self._set_omitted_fields(omitted_fields)

    def is_omitted(self, name: str) -> bool:
        """Return whether the field `name` was not passed, and so has its default value."""
        return name in vars(self)["omitted_fields"]

    def _validate(self) -> None:
        choices = {
            "style": get_args(Style),
            "cover": get_args(Cover),
            "codec": get_args(Codec),
            "quality": get_args(Quality),
            "device": get_args(Device),
            "hardware_encoder": (*get_args(HardwareBackend), None),
        }
        for name, allowed in choices.items():
            if (value := getattr(self, name)) not in allowed:
                allowed_text = ", ".join(map(str, allowed))
                raise UsageError(f"{name} must be one of {allowed_text}, not {value!r}")
        if not isinstance(self.keep_above, Real) or not 0 < self.keep_above < 1:
            raise UsageError(f"keep_above must lie between 0 and 1, not {self.keep_above!r}")
        if self.jobs is not None and (not isinstance(self.jobs, Integral) or self.jobs < 1):
            raise UsageError(f"jobs must be 1 or more, not {self.jobs!r}")
        for name in ("sticker", "models", "scheduler"):
            if not isinstance(value := getattr(self, name), str | os.PathLike | None):
                raise UsageError(f"{name} must be a string or a path, not {value!r}")
        for name in ("everyone", "thorough", "only_subjects", "reencode", "overwrite"):
            if (value := getattr(self, name)) not in (True, False):
                raise UsageError(f"{name} must be True or False, not {value!r}")
        if self.sticker is not None and self.style not in ("blur", "sticker"):
            raise UsageError(f"a sticker cannot go with the {self.style} style")

    def _normalize(self) -> None:
        """Make references tuples and paths absolute, and fill in the implied values."""
        for name in ("keep", "hide"):
            value = getattr(self, name)
            is_collection = isinstance(value, Iterable) and not isinstance(value, str)
            references = tuple(value) if is_collection else (value,)
            if not all(isinstance(reference, str | os.PathLike) for reference in references):
                raise UsageError(f"{name} must hold paths or cast names, not {value!r}")
            object.__setattr__(self, name, references)
        if self.sticker is not None:
            object.__setattr__(self, "style", "sticker")
            object.__setattr__(self, "sticker", Path(self.sticker).absolute())
        models = self.models or os.environ.get("BLURGUARD_MODELS")
        object.__setattr__(self, "models", Path(models).absolute() if models else None)

    def _set_omitted_fields(self, inherited_fields: Sequence[str]) -> None:
        passed_fields = vars(self).pop("_passed_fields") - set(inherited_fields)
        omitted = {
            entry.name
            for entry in fields(self)
            if entry.name not in passed_fields and getattr(self, entry.name) == entry.default
        }
        if "style" not in omitted:  # a sticker belongs to the style that it was chosen with
            omitted.discard("sticker")
        object.__setattr__(self, "omitted_fields", tuple(sorted(omitted)))
