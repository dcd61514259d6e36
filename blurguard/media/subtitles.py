"""An allowlist for subtitle text: only speech and its styling reach the output.

Drones and dashcams write their position or clock as subtitles, in more formats than a denylist
could hold. All of them need more digits or symbols than a line of speech has.
"""

import re
import unicodedata
from dataclasses import dataclass

TEXT_SUBTITLE_CODECS = {"mov_text", "subrip", "srt", "ass", "ssa", "webvtt", "text"}
ASS_CODECS = ("ass", "ssa")
NUMBER = re.compile(r"\d+(?:[^\w\s]\d+)*")
WORD = re.compile(r"[^\W\d]+")
SPOKEN_NUMBER = re.compile(r"\d{1,4}|\d{1,3},000|\d\d?:\d\d|(?P<fraction>\d{1,3}[.,]\d\d?)")
SPEECH_SYMBOLS = "♪♫~>\u200c\u200d\u200e\u200f\ufffd"
COORDINATE_SYMBOLS = "º\u2032\u2033"  # Unicode classes these as letters or punctuation
# In a title: degrees, a labeled reading, and an Open Location Code.
TITLE_TELEMETRY = re.compile(r"(?i)[°˚]|=\W*\d|[2-9CFGHJMPQRVWX]{4}\+[2-9CFGHJMPQRVWX]{2}")
TITLE_QUANTITY = re.compile(
    r"(?i)(?<![\w.,])(?:\d{1,3}(?:\.\d)? ?(?:khz|kbps|kb/s|fps|-?bit)\b|(?:180|360)°(?! ?[\dEW]\b))"
)
TITLE_NUMBER = re.compile(r"\d(?:\D\d)?")  # such as 2, 5.1 or 1/2
MARKUP = re.compile(
    r"(?i)</?(?:[biusc]|v|font|ruby|rt|lang)(?:\.[a-z_]+)*>|<v [^\W\d]+(?: [^\W\d]+)*>|&[a-z]+;"
    r"|<font(?: (?:color=\"?#?\w{3,8}\"?|size=\"?\d{1,3}\"?|face=\"[a-z ]+\"))+>|\\[nh]"
)
ASS_OVERRIDES = re.compile(r"\{[^}]*\}")
ASS_STYLE_OVERRIDES = re.compile(
    r"\{(?:\\(?:[1-4]?[ac]&H[0-9A-Fa-f]{1,8}&?|fn[A-Za-z ]+|r"
    r"|(?:[biusqkK]|kf|an?|fs|fsc[xy]|fsp|fr[xyz]?|bord|shad|blur|be)-?\d{1,3}(?:\.\d\d?)?"
    r"|(?:pos|move|org|fad|i?clip)\((?:-?\d{1,4}(?:\.\d\d?)?,? ?){2,6}\)))+\}"
)
ASS_HEADER_LINE = re.compile(
    r"\[(?:Script Info|V4\+? Styles|Events)\]|ScriptType: ?v4\.00\+?|Format:[A-Za-z, ]+"
    r"|(?:PlayRes[XY]|LayoutRes[XY]|WrapStyle): ?\d{1,5}|ScaledBorderAndShadow: ?(?i:yes|no)"
    r"|YCbCr Matrix: ?(?:None|(?:TV|PC)\.\w{3,4})"
    r"|Style:(?P<names>[^,]*,[^,]*)(?:, ?(?:&H[0-9A-Fa-f]{1,8}|-?\d{1,10}(?:\.\d{1,3})?))+"
)
ASS_EVENT_FIELD_COUNT = 9  # read order, layer, style, speaker, three margins, effect and text
TX3G_STYLE_RECORD_BYTES = 12  # in a sample's `styl` box


@dataclass(frozen=True)
class SpeechFilterConfig:
    """The limits that tell speech from telemetry."""

    max_numbers_per_line: int = 2
    max_bare_digits: int = 2  # a line may be only a number this short, as in a countdown
    max_title_digits: int = 3  # a title may have this many one-digit numbers, as in "AC3 5.1"
    max_unsafe_fraction: float = 0.25  # of a track's lines; above it, the whole track is dropped
    min_telemetry_lines: int = 3  # with a number, in a track where most lines have one


DEFAULT_SPEECH_FILTER_CONFIG = SpeechFilterConfig()


def is_speech(text: str, config: SpeechFilterConfig = DEFAULT_SPEECH_FILTER_CONFIG) -> bool:
    """Return whether `text` has too few numbers and symbols to be a position or a date."""
    matches = [SPOKEN_NUMBER.fullmatch(number) for number in NUMBER.findall(text)]
    max_count = config.max_numbers_per_line
    if len(matches) > max_count or not all(matches):
        return False
    if len(matches) == max_count and len(WORD.findall(text)) <= max_count:
        return False  # not a sentence, but a date or a labeled reading
    fraction_count = sum(bool(match and match["fraction"]) for match in matches)
    digit_count, letter_count = sum(map(str.isdecimal, text)), sum(map(str.isalpha, text))
    return (
        fraction_count <= 1
        and digit_count <= max(letter_count, config.max_bare_digits)
        and all(map(_is_speech_character, text))
    )


def is_safe_title(title: str, config: SpeechFilterConfig = DEFAULT_SPEECH_FILTER_CONFIG) -> bool:
    """Return whether the track or chapter `title` can hold no position or date.

    Unlike speech, a title may have symbols, and numbers without a sentence around them.
    """
    text = TITLE_QUANTITY.sub("-", title)
    if TITLE_TELEMETRY.search(text):
        return False
    text = "".join("-" if unicodedata.category(item)[0] == "S" else item for item in text)
    has_few_digits = sum(map(str.isdecimal, text)) <= config.max_title_digits
    if has_few_digits and all(map(TITLE_NUMBER.fullmatch, NUMBER.findall(text))):
        return all(map(_is_speech_character, text))
    return is_speech(text, config)


def _is_speech_character(character: str) -> bool:
    category = unicodedata.category(character)
    is_emoji = category == "So" and ord(character) > 0xFFFF
    is_text = category[0] in "LMP" or category in ("Nd", "Sc") or character.isspace()
    is_allowed = is_text or is_emoji or character in SPEECH_SYMBOLS
    return is_allowed and character not in COORDINATE_SYMBOLS


@dataclass(frozen=True)
class Cue:
    """One subtitle packet."""

    text: str  # without markup
    payload: bytes  # the packet's data, reduced to the text and its styling

    @property
    def is_safe(self) -> bool:
        return is_speech(self.text)


def parse_cue(codec: str, payload: bytes) -> Cue:
    """Return the cue in the packet `payload` of a text subtitle `codec`."""
    if codec == "mov_text":
        return _parse_tx3g_cue(payload)
    if codec in ASS_CODECS:
        return _parse_ass_cue(_decode_text(payload))
    return Cue(_strip_markup(_decode_text(payload)), payload)


def _parse_tx3g_cue(payload: bytes) -> Cue:
    text_end = 2 + int.from_bytes(payload[:2])
    boxes = payload[text_end:]
    styl_bytes = 10 + TX3G_STYLE_RECORD_BYTES * int.from_bytes(boxes[8:10])
    styl_box = boxes[:styl_bytes] if boxes.startswith(styl_bytes.to_bytes(4) + b"styl") else b""
    return Cue(_strip_markup(_decode_text(payload[2:text_end])), payload[:text_end] + styl_box)


def _parse_ass_cue(event: str) -> Cue:
    fields = event.split(",", ASS_EVENT_FIELD_COUNT - 1)
    if len(fields) < ASS_EVENT_FIELD_COUNT:
        return Cue(event, b"")
    read_order, layer, style, _speaker, *margins, _effect, text = fields
    read_order, layer, *margins = (
        value if value.isdecimal() else "0" for value in (read_order, layer, *margins)
    )
    text = ASS_OVERRIDES.sub(
        lambda match: match[0] if ASS_STYLE_OVERRIDES.fullmatch(match[0]) else "", text
    )
    style = style if is_speech(style) else "Default"
    sanitized_event = ",".join([read_order, layer, style, "", *margins, "", text])
    return Cue(_strip_markup(text), sanitized_event.encode())


def _decode_text(data: bytes) -> str:
    return data.rstrip(b"\0").decode(errors="replace").lstrip("\ufeff")


def _strip_markup(text: str) -> str:
    return MARKUP.sub(" ", ASS_STYLE_OVERRIDES.sub("", text))


def is_caption_track(
    cues: list[Cue], config: SpeechFilterConfig = DEFAULT_SPEECH_FILTER_CONFIG
) -> bool:
    """Return whether a track's `cues` are speech rather than sensor readings."""
    lines = [cue.text for cue in cues if cue.text.strip()]
    numeric_count = sum(bool(NUMBER.search(line)) for line in lines)
    if numeric_count >= config.min_telemetry_lines and 2 * numeric_count > len(lines):
        return False
    unsafe_count = sum(not is_speech(line, config) for line in lines)
    return unsafe_count <= config.max_unsafe_fraction * len(lines)


def sanitize_subtitle_header(codec: str, header: bytes) -> bytes:
    """Return the extradata `header` without authors, comments, file paths and attachments."""
    if codec not in ASS_CODECS:
        return header if codec == "mov_text" else b""  # mov_text has only a binary style record
    matches = (
        ASS_HEADER_LINE.fullmatch(line.strip()) for line in _decode_text(header).splitlines()
    )
    safe_lines = (match[0] for match in matches if match and is_speech(match["names"] or ""))
    return "".join(f"{line}\n" for line in safe_lines).encode()
