"""The contact sheet: one image, in the data directory, of everyone whom a batch left visible."""

import logging
import secrets
import time
from contextlib import suppress
from pathlib import Path

from blurguard.errors import OutputError, describe_cause
from blurguard.pipeline.result import Result
from blurguard.utils.directories import get_data_directory
from blurguard.utils.filesystem import write_atomically

logger = logging.getLogger(__name__)

MAX_STORED_SHEETS = 10
MAX_TILES = 2000  # bounded by JPEG's maximum height


def save_contact_sheet(results: list[Result]) -> Path | None:
    """Write the thumbnails in `results`, those that need review first, and delete old sheets.

    Returns the sheet's path, or None if nobody is visible or it cannot be written.
    """
    entries = [
        (result, person) for result in results for person in result.visible if person.thumbnail
    ]
    if not entries:
        return None
    from blurguard.media.images import ContactSheetTile, write_contact_sheet

    entries.sort(key=lambda entry: entry[1].doubt is None)
    tiles = [
        ContactSheetTile(
            person.thumbnail,
            [result.source.name, ", ".join(filter(None, [person.label, person.doubt]))],
            bool(person.doubt),
        )
        for result, person in entries[:MAX_TILES]
    ]
    directory = get_data_directory() / "sheets"
    path = directory / f"{time.strftime('%Y-%m-%d-%H%M%S')}-{secrets.token_hex(2)}.jpg"
    try:
        with write_atomically(path, mode=0o600) as partial_path:
            write_contact_sheet(tiles, partial_path)
    except OutputError as error:  # the outputs are published, so the results must be returned
        logger.info("no contact sheet: %s", describe_cause(error))
        return None
    with suppress(OSError):
        for old_path in sorted(set(directory.glob("*.jpg")) - {path})[: 1 - MAX_STORED_SHEETS]:
            old_path.unlink(missing_ok=True)
    return path
