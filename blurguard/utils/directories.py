"""The user's data and cache directories, and the hash keys that name the files in them."""

import hashlib
import json
import os
from pathlib import Path

import platformdirs

from blurguard.errors import SetupError, describe_cause

KEY_LENGTH = 24  # hexadecimal digits


def get_data_directory() -> Path:
    """Return the absolute path of the data directory, creating it if it does not exist."""
    directory = Path(os.environ.get("BLURGUARD_HOME") or platformdirs.user_data_dir("blurguard"))
    try:
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise _make_unwritable_error(directory, describe_cause(error)) from error
    return directory.absolute()


def check_data_directory() -> None:
    """Raise `SetupError` unless the data directory is writable."""
    if not os.access(directory := get_data_directory(), os.W_OK):
        raise _make_unwritable_error(directory, "it is read-only")


def _make_unwritable_error(directory: Path, cause: str) -> SetupError:
    return SetupError(
        f"the data folder {directory} cannot be written ({cause}): "
        "set BLURGUARD_HOME to one that can"
    )


def get_cache_directory() -> Path:
    """Return the directory for files that can be rebuilt. It may not exist yet."""
    return Path(os.environ.get("BLURGUARD_CACHE") or platformdirs.user_cache_dir("blurguard"))


def compute_key(*values: object) -> str:
    """Return a truncated SHA-256 of `values` as JSON. Stored files depend on its stability."""
    return hashlib.sha256(json.dumps(values, default=str).encode()).hexdigest()[:KEY_LENGTH]
