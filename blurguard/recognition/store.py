"""The cast store: one JSON file per person in the data directory, readable only by its owner.

A file holds small crops and no derived features, so that it stays valid when a model changes.
"""

import base64
import unicodedata
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import cv2
import numpy as np
from pydantic import BaseModel, Field, ValidationError

from blurguard.errors import BlurGuardError, UsageError
from blurguard.features import embedding
from blurguard.recognition.descriptors import CROP_SIDE_PX
from blurguard.recognition.gallery import PersonCrop
from blurguard.utils.directories import compute_key, get_data_directory
from blurguard.utils.filesystem import remove_stale_partial_files, write_atomically
from blurguard.utils.geometry import Array

MAX_NAME_LENGTH = 100


class _StoredCrop(BaseModel):
    """A `PersonCrop` under the file format's keys. Images are base64 PNG."""

    bust: str  # `upper_body`
    room: tuple[float, float]  # `margins_face_sizes`
    face: str | None


class _CastFile(BaseModel):
    format: Literal["blurguard-cast"]
    version: Literal[1]
    name: str
    views: list[_StoredCrop] = Field(min_length=1)


@dataclass(frozen=True)
class CastMember:
    """An enrolled person."""

    name: str
    crops: list[PersonCrop]


def get_member_path(name: str) -> Path:
    """Return the file path for `name`, ignoring its case, Unicode form and outer whitespace."""
    key = compute_key(unicodedata.normalize("NFC", name).strip().casefold())
    return _get_cast_directory() / f"{key}.json"


def load_member(path: Path) -> CastMember:
    """Return the member in the cast file at `path`, or raise `BlurGuardError` if it is invalid."""
    try:
        cast_file = _CastFile.model_validate_json(path.read_bytes())
        return CastMember(cast_file.name, list(map(_deserialize_crop, cast_file.views)))
    except ValidationError as error:
        first_error = error.errors()[0]
        field_path = ".".join(map(str, first_error["loc"]))
        raise BlurGuardError(
            f"cast file {path} is damaged or too new: {field_path}: {first_error['msg']}"
        ) from error
    except ValueError as error:
        raise BlurGuardError(f"cast file {path} is damaged: {error}") from error


def list_members() -> list[CastMember]:
    """Return every member, sorted by name."""
    members = map(load_member, _get_cast_directory().glob("*.json"))
    return sorted(members, key=lambda member: member.name)


def add_member(name: str, crops: list[PersonCrop]) -> CastMember:
    """Store `crops` under `name`, after any that it already has, and return the whole member."""
    if not name.strip() or len(name) > MAX_NAME_LENGTH or not name.isprintable():
        raise UsageError(f"a name must be 1 to {MAX_NAME_LENGTH} printable characters")
    path = get_member_path(name)
    member = CastMember(name.strip(), (load_member(path).crops if path.exists() else []) + crops)
    stored_crops = list(map(_serialize_crop, member.crops))
    path.parent.mkdir(mode=0o700, exist_ok=True)
    with write_atomically(path, mode=0o600) as partial_path:
        content = _CastFile(
            format="blurguard-cast", version=1, name=member.name, views=stored_crops
        )
        partial_path.write_text(content.model_dump_json(), encoding="utf-8")
    return member


def remove_member(name: str) -> None:
    """Delete the file of the member `name`, or raise `UsageError` if there is none."""
    path = get_member_path(name)
    if not path.exists():
        raise UsageError(f"nobody in the cast is called {name}")
    remove_stale_partial_files(path)
    path.unlink()


def _get_cast_directory() -> Path:
    return get_data_directory() / "cast"


def _serialize_crop(crop: PersonCrop) -> _StoredCrop:
    face = None if crop.face is None else _encode_image(crop.face)
    return _StoredCrop(bust=_encode_image(crop.upper_body), room=crop.margins_face_sizes, face=face)


def _deserialize_crop(stored: _StoredCrop) -> PersonCrop:
    upper_body = _decode_image(stored.bust, CROP_SIDE_PX)
    face = _decode_image(stored.face, embedding.INPUT_SIDE_PX) if stored.face else None
    return PersonCrop(upper_body, stored.room, face)


def _encode_image(image: Array) -> str:
    return base64.b64encode(cv2.imencode(".png", image)[1]).decode()


def _decode_image(base64_png: str, side_px: int) -> Array:
    png = base64.b64decode(base64_png) or b"0"  # OpenCV raises on an empty buffer
    image = cv2.imdecode(np.frombuffer(png, np.uint8), cv2.IMREAD_COLOR)
    if image is None or image.shape != (side_px, side_px, 3):
        raise ValueError(f"a stored crop is not a {side_px}x{side_px} image")
    return image
