"""Describing an error in a plan file by its line number."""

import json
import re
from collections.abc import Iterator
from itertools import count

from pydantic import ValidationError

from blurguard.errors import PlanError
from blurguard.plan.schema import describe_validation_error

JSON_SEPARATORS = re.compile(r"[\s,:]*")


def describe_parse_error(error: Exception, file_bytes: bytes) -> str:
    """Return "line N: cause" for an `error` from decoding or validating the JSON `file_bytes`."""
    if isinstance(error, json.JSONDecodeError):
        return f"line {error.lineno}, column {error.colno}: {error.msg}"
    if isinstance(error, UnicodeDecodeError):
        line_number = error.object.count(b"\n", 0, error.start) + 1
        return f"line {line_number}: the text is not {error.encoding.upper()}"
    if not isinstance(error, ValidationError | PlanError):
        return str(error)
    cause = describe_validation_error(error) if isinstance(error, ValidationError) else str(error)
    text = file_bytes.decode(json.detect_encoding(file_bytes), "replace")
    offset = _skip_separators(text, 0)
    # `cause` starts with a path such as "people[1].verdict". A missing key gives its parent's line.
    for key in re.findall(r"[^.\[\]]+", cause.partition(": ")[0]):
        offset = dict(_iter_children(text, offset)).get(key, offset)
    line_number = text.count("\n", 0, offset) + 1
    return f"line {line_number}: {cause}"


def _iter_children(text: str, offset: int) -> Iterator[tuple[str, int]]:
    """Yield the key or index, and the offset, of each item of the JSON value at `text[offset]`."""
    bracket, decoder = text[offset], json.JSONDecoder()
    offset += 1
    for index in count() if bracket in "[{" else ():
        if text[offset := _skip_separators(text, offset)] in "]}":
            return
        key, offset = decoder.raw_decode(text, offset) if bracket == "{" else (index, offset)
        offset = _skip_separators(text, offset)
        yield str(key), offset
        _, offset = decoder.raw_decode(text, offset)


def _skip_separators(text: str, offset: int) -> int:
    match = JSON_SEPARATORS.match(text, offset)
    assert match
    return match.end()
