"""The plan's schema, which docs/plan.md describes. Every field name is a stored key."""

from difflib import get_close_matches
from fractions import Fraction
from itertools import pairwise
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PositiveInt,
    ValidationError,
    model_validator,
)

from blurguard.errors import PlanError
from blurguard.plan.tracks import Keyframe
from blurguard.settings import Cover, Style
from blurguard.utils.directories import compute_key
from blurguard.utils.geometry import Size
from blurguard.utils.intervals import ShotIntervals

PLAN_VERSION = 2
MAX_COORDINATE_PX = 10**6
NO_PERSON_ID = 0
CHECKSUM_HASH_LENGTH = 8  # hexadecimal digits
DUPLICATE_KEY = object()  # the value of a repeated JSON key, which no field accepts
MIN_SPAN_GAP_SECONDS = 0.5  # `PlanContent.spans` merges across shorter gaps

HIDE_EVERYONE_RULE = "everyone"  # the stored forced-hide rule of `--everyone`


def format_hide_rule(name: str) -> str:
    """Return the stored forced-hide rule of `--hide name`."""
    return f"hide {name}"


class StrictModel(BaseModel):
    """A model that validates on construction and assignment, and raises `PlanError`."""

    model_config = ConfigDict(extra="forbid", validate_assignment=True)

    def __init__(self, /, **fields: Any) -> None:
        try:
            super().__init__(**fields)
        except ValidationError as error:
            raise PlanError(describe_validation_error(error)) from error

    # Otherwise pydantic builds nested models through `__init__`, and errors lose their location.
    __init__.__pydantic_base_init__ = True  # type: ignore[attr-defined]

    def __setattr__(self, name: str, value: Any) -> None:
        previous_fields = dict(vars(self))
        try:
            super().__setattr__(name, value)
        except ValidationError as error:
            vars(self).update(previous_fields)  # model validators run after the assignment
            raise PlanError(describe_validation_error(error)) from error


def describe_validation_error(error: ValidationError) -> str:
    """Return the most informative entry of `error`, as "people[1].verdict: message"."""
    # A misspelled key is also reported as a missing field, which says less.
    details = min(error.errors(), key=lambda entry: entry["type"] != "extra_forbidden")
    parts = (f"[{part}]" if isinstance(part, int) else f".{part}" for part in details["loc"])
    location = "".join(parts).lstrip(".")
    message = details["msg"].removeprefix("Value error, ")
    if details["type"] in ("extra_forbidden", "no_such_attribute"):
        names = [name for model in StrictModel.__subclasses__() for name in model.model_fields]
        matches = get_close_matches(str(details["loc"][-1]).lower(), names, 1, cutoff=0.7)
        message = f"unknown field (did you mean {matches[0]}?)" if matches else "unknown field"
    elif details["input"] is DUPLICATE_KEY:
        message = "given twice"
    return f"{location}: {message}" if location else message


def _normalize_keyword(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _validate_track(track: list[Keyframe]) -> list[Keyframe]:
    limit = MAX_COORDINATE_PX
    for index, (_, x1, y1, x2, y2) in enumerate(track):
        if not (-limit < x1 < x2 < limit and -limit < y1 < y2 < limit):
            raise ValueError(f"box {index} must be [time, x1, y1, x2, y2] with x1 < x2 and y1 < y2")
    for index, (previous, keyframe) in enumerate(pairwise(track), 1):
        if keyframe[0] <= previous[0]:
            raise ValueError(f"the time of box {index} must be later than the one before")
    return track


_NORMALIZED = BeforeValidator(_normalize_keyword)

Track = Annotated[list[Keyframe], Field(min_length=1), AfterValidator(_validate_track)]
Verdict = Literal["keep", "hide"]
VerdictOrigin = Literal["model", "everyone", "cast", "audit", "user", "elsewhere"]
PersonReviewReason = Literal["close keep", "close hide", "unfamiliar scene", "faint crowd"]


class SourceInfo(StrictModel):
    """The video or photo that a plan belongs to."""

    path: str
    sha256: str
    width: PositiveInt
    height: PositiveInt
    frames: PositiveInt
    time_base: tuple[PositiveInt, PositiveInt]  # seconds per pts, as a fraction
    start: Annotated[int, Field(gt=-(2**62))]  # pts of the first frame
    end: Annotated[int, Field(lt=2**62)]  # pts of the last frame

    @property
    def size(self) -> Size:
        return self.width, self.height

    @property
    def duration(self) -> float:
        """The duration in seconds, assuming that the last frame lasts the mean frame duration."""
        return self.to_seconds(self.end) * self.frames / max(self.frames - 1, 1)

    def to_seconds(self, pts: int) -> float:
        """Return `pts` in seconds since the first frame."""
        return float((pts - self.start) * Fraction(*self.time_base))

    def to_pts(self, seconds: float) -> int:
        """Return the pts that lies `seconds` after the first frame, clamped to the video."""
        try:
            pts = self.start + round(Fraction(seconds) / Fraction(*self.time_base))
        except (ValueError, TypeError, OverflowError) as error:
            raise PlanError(f"{seconds!r} is not a number of seconds") from error
        return min(max(pts, self.start), self.end)

    def to_pts_duration(self, seconds: float) -> int:
        """Return a duration of `seconds` in pts units, at least 1."""
        return max(round(Fraction(seconds) / Fraction(*self.time_base)), 1)


class Person(StrictModel):
    """A tracked face or, depending on `kind`, a "region" to hide or a "clear" area."""

    id: PositiveInt
    verdict: Annotated[Verdict, _NORMALIZED]
    by: Annotated[VerdictOrigin, _NORMALIZED] = "user"
    probability: Annotated[float, Field(ge=0, le=1)] | None = None  # of being a subject
    uncertain: bool = False
    doubt: PersonReviewReason | None = None  # why the verdict needs review
    kind: Annotated[Literal["face", "region", "clear"], _NORMALIZED] = "face"
    style: Annotated[Style | None, _NORMALIZED] = None
    cover: Annotated[Cover | None, _NORMALIZED] = None
    sticker: str | None = None  # path of a PNG
    name: str | None = None
    reason: str | None = None
    ordered_hidden: bool | None = None  # a `--hide` reference matches, or may match
    leans: list[tuple[int, int]] | None = None  # (pts, clockwise roll in degrees)
    clearest: int | None = None  # pts of the best view of the face
    placed: list[int] | None = None  # pts at which the user positioned a tracked box
    unsure: list[tuple[int, int]] | None = None  # pts ranges in which that box may have drifted
    tracks: Annotated[list[Track], Field(min_length=1)]

    @model_validator(mode="after")
    def _validate_clear_area(self) -> Self:
        if self.kind == "clear" and self.hidden:
            raise ValueError("verdict: a clear area cannot be hidden, so remove it instead")
        return self

    @property
    def hidden(self) -> bool:
        return self.verdict == "hide"

    def set_user_verdict(self, verdict: Verdict) -> None:
        """Set `verdict` as the user's decision, which clears the review flags."""
        self.verdict = verdict
        self.by = "user"
        self.uncertain = False
        self.reason = None
        self.doubt = None


def compute_checksums(people: list[Person]) -> dict[int, str]:
    """Return, by id, a stored digest of everything about each of `people` that affects rendering.

    Its form is "<first letter of the verdict>-<by>-<hash>".
    """
    checksums = {}
    for person in people:
        key = compute_key((person.style, person.cover, person.sticker), person.kind, person.tracks)
        checksums[person.id] = f"{person.verdict[0]}-{person.by}-{key[:CHECKSUM_HASH_LENGTH]}"
    return checksums


class Provenance(StrictModel):
    """The state in which BlurGuard left a plan. It is in the file, so edits show in any copy."""

    analysis: str = ""  # key of the models and settings; empty once they no longer explain the plan
    orders: list[str] = []  # the forced-hide rules of the analysis
    corrections: dict[str, int] = {}  # applied correction id -> person id, or NO_PERSON_ID
    seals: dict[int, str] = {}  # see `compute_checksums`


class PlanContent(StrictModel):
    """Every person's tracks and verdict, which is all that rendering needs from the analysis."""

    format: Literal["blurguard-plan"] = "blurguard-plan"
    version: Literal[2] = 2
    source: SourceInfo
    cuts: list[int] = []  # the first pts of every shot except the first
    notices: list[str] = []
    people: list[Person]
    stamp: Provenance | None = None

    @model_validator(mode="after")
    def _validate_consistency(self) -> Self:
        if message := self.find_inconsistency():
            raise ValueError(message)
        return self

    def find_inconsistency(self) -> str | None:
        """Return a message for the first duplicate id or out-of-range track, or None."""
        person_ids: set[int] = set()
        start, end = self.source.start, self.source.end
        for person_index, person in enumerate(self.people):
            if person.id in person_ids:
                return f"people[{person_index}].id: {person.id} is used twice"
            person_ids.add(person.id)
            for track_index, track in enumerate(person.tracks):
                if track[0][0] < start or track[-1][0] > end:
                    location = f"people[{person_index}].tracks[{track_index}]"
                    return f"{location}: times must lie between {start} and {end}"
        return None

    @property
    def shots(self) -> ShotIntervals:
        return ShotIntervals(self.source.start, self.cuts, self.source.end)

    @property
    def next_id(self) -> int:
        return max((person.id for person in self.people), default=0) + 1

    def person(self, id: int) -> Person:
        """Return the person with `id`, or raise `PlanError`."""
        for person in self.people:
            if person.id == id:
                return person
        raise PlanError(f"the plan has no person {id!r}")

    def spans(self, person: Person) -> list[tuple[float, float]]:
        """Return the (start, end) seconds in which `person` appears, merged across short gaps."""
        spans: list[tuple[float, float]] = []
        for track in sorted(person.tracks):
            start, end = self.source.to_seconds(track[0][0]), self.source.to_seconds(track[-1][0])
            if spans and start - spans[-1][1] < MIN_SPAN_GAP_SECONDS:
                spans[-1] = (spans[-1][0], max(end, spans[-1][1]))
            else:
                spans.append((start, end))
        return spans
