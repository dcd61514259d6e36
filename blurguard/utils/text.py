"""Formatting counts, times and lists for summaries and notices."""

SecondsRange = tuple[float, float]  # start, end


def format_count(count: int, singular: str, plural: str = "") -> str:
    """Return `count` with its noun, as in "2 files". `plural` defaults to `singular` plus "s"."""
    return f"{count} {singular if count == 1 else plural or singular + 's'}"


def format_timestamp(seconds: float) -> str:
    """Return `seconds` as minutes, seconds and tenths, as in "1:05.3"."""
    minutes, tenths = divmod(round(seconds * 10), 600)
    return f"{minutes}:{tenths / 10:04.1f}"


def format_truncated_list(items: list[str], max_items: int, separator: str = ", ") -> str:
    """Return the first `max_items` of `items`, joined by `separator`, and a count of the rest."""
    text = separator.join(items[:max_items])
    return f"{text} and {len(items) - max_items} more" if len(items) > max_items else text


def format_time_ranges(ranges: list[SecondsRange], max_items: int = 3) -> str:
    """Return the first `max_items` of `ranges`, as in "0:01.0-0:02.5 and 3 more"."""
    items = [f"{format_timestamp(start)}-{format_timestamp(end)}" for start, end in ranges]
    return format_truncated_list(items, max_items)
