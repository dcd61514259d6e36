"""Pillow helpers: reads stickers, encodes images, and writes contact sheets."""

import io
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageOps

from blurguard.errors import UsageError, describe_cause
from blurguard.utils.geometry import Array


def read_sticker(path: Path, max_side_px: int) -> Array:
    """Return the image at `path` as (H, W, 4) uint8 RGBA, at most `max_side_px` on a side.

    Transparent margins are cropped. Raises `UsageError` if the file cannot be read.
    """
    try:
        with Image.open(path, formats=("PNG", "WEBP", "JPEG")) as image:
            rgba = ImageOps.exif_transpose(image).convert("RGBA")
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        cause = describe_cause(error)
        raise UsageError(f"the sticker {path} is not a readable PNG: {cause}") from error
    rgba = rgba.crop(rgba.getbbox())
    rgba.thumbnail((max_side_px, max_side_px))
    return np.array(rgba)


def encode_image(image: Image.Image, image_format: str, **options: Any) -> bytes:
    """Return `image` encoded in `image_format`, with Pillow's save `options`.

    Use this instead of saving to a file, where Pillow ignores a short write on a full disk.
    """
    buffer = io.BytesIO()
    image.save(buffer, image_format, **options)
    return buffer.getvalue()


class ContactSheetTile(NamedTuple):
    """One thumbnail and its caption."""

    jpeg: bytes
    caption_lines: Sequence[str]
    highlighted: bool


@dataclass(frozen=True)
class ContactSheetConfig:
    """The layout and colors of a contact sheet."""

    column_count: int = 8
    thumbnail_px: int = 160
    gap_px: int = 10
    line_height_px: int = 15
    font_size_px: int = 12
    background_color: str = "white"
    text_color: str = "black"
    highlight_color: str = "#c2410c"


DEFAULT_CONTACT_SHEET_CONFIG = ContactSheetConfig()


def write_contact_sheet(
    tiles: Sequence[ContactSheetTile],
    path: Path,
    config: ContactSheetConfig = DEFAULT_CONTACT_SHEET_CONFIG,
) -> None:
    """Write a grid of `tiles`, of which there must be at least one, to `path` as a JPEG."""
    from PIL import ImageDraw, ImageFont  # FreeType is not needed to read a sticker

    font = ImageFont.load_default(config.font_size_px)
    side_px, gap_px = config.thumbnail_px, config.gap_px
    max_line_count = max(len(tile.caption_lines) for tile in tiles)
    cell_width = side_px + gap_px
    cell_height = side_px + gap_px + config.line_height_px * max_line_count
    column_count = min(len(tiles), config.column_count)
    row_count = -(-len(tiles) // column_count)
    sheet_size = column_count * cell_width + gap_px, row_count * cell_height + gap_px
    sheet = Image.new("RGB", sheet_size, config.background_color)
    draw = ImageDraw.Draw(sheet)
    for index, tile in enumerate(tiles):
        row, column = divmod(index, column_count)
        left, top = gap_px + column * cell_width, gap_px + row * cell_height
        sheet.paste(Image.open(io.BytesIO(tile.jpeg)).resize((side_px, side_px)), (left, top))
        color = config.highlight_color if tile.highlighted else config.text_color
        if tile.highlighted:
            border = left, top, left + side_px - 1, top + side_px - 1
            draw.rectangle(border, outline=color, width=4)
        for line_index, line in enumerate(tile.caption_lines):
            text = "".join(character if character.isprintable() else "?" for character in line)
            while draw.textlength(text, font) > side_px:  # similar file names differ at the end
                text = "..." + text[4:]
            text_top = top + side_px + 2 + line_index * config.line_height_px
            draw.text((left, text_top), text, color, font)
    path.write_bytes(encode_image(sheet, "JPEG", quality=88))
