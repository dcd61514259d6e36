"""The masks that a plan specifies at any pts, including the fades at the ends of tracks."""

from bisect import bisect_left, bisect_right
from collections.abc import Set
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

from blurguard.plan.plan import Plan
from blurguard.plan.schema import Person
from blurguard.plan.timeline import Timeline, TrackSample
from blurguard.plan.tracks import Keyframe
from blurguard.rendering.config import DEFAULT_RENDERER_CONFIG, RendererConfig
from blurguard.segmentation.head_masks import Superellipse, build_mask_shape
from blurguard.settings import Cover, Style
from blurguard.utils.geometry import Box, Size


@dataclass(frozen=True)
class RenderOptions:
    """How people are hidden, unless the plan overrides it for a person."""

    style: Style = "blur"
    cover: Cover = "head"
    sticker: str | None = None
    only_subjects: bool = False

    def resolve_style(self, person: Person) -> Style:
        """Return the style that applies to `person`."""
        return person.style or ("sticker" if person.sticker else self.style)


class HeadMask(NamedTuple):
    """One hidden head or drawn region, in frame pixels."""

    shape: Superellipse
    face_box: Box
    style: Style
    opacity: float = 1  # below 1 only before and after a track, where no face is visible
    sticker: str | None = None  # an image path; None selects the built-in sticker
    person_id: int = 0


class SubjectFace(NamedTuple):
    """The face of a person who stays visible, in frame pixels."""

    person_id: int
    shot_index: int
    box: Box


class FrameMasks(NamedTuple):
    """Everything that a plan specifies for one frame."""

    masks: list[HeadMask]
    subjects: list[SubjectFace]
    clear_boxes: list[Box]  # areas that are never masked


class _TrackEndpoint(NamedTuple):
    keyframe: Keyframe
    person: Person


class MaskTimeline:
    """Looks up the masks of `plan` by pts, fastest in increasing order."""

    def __init__(
        self, plan: Plan, options: RenderOptions, config: RendererConfig = DEFAULT_RENDERER_CONFIG
    ) -> None:
        self._plan, self._options, self._config = plan, options, config
        self._shots = plan.shots
        self._pts_per_second = float(1 / Fraction(*plan.source.time_base))
        self._fade_pts = plan.source.to_pts_duration(config.fade_seconds)
        hidden_people = [person for person in plan.people if person.hidden]
        self._timeline, self._hidden_timeline = Timeline(plan.people), Timeline(hidden_people)
        self._track_starts = _sort_endpoints(hidden_people, keyframe_index=0)
        self._track_ends = _sort_endpoints(hidden_people, keyframe_index=-1)
        self.has_clear_areas = any(person.kind == "clear" for person in plan.people)

    def has_masks_between(self, first_pts: int, last_pts: int) -> bool:
        """Return whether any frame from `first_pts` to `last_pts`, inclusive, has a mask."""
        has_tracks = self._hidden_timeline.has_tracks_between(first_pts, last_pts)
        return has_tracks or bool(self._find_fading_endpoints(first_pts, last_pts))

    def get_masks(
        self, pts: int, frame_size: Size, removed_ids: Set[int] = frozenset()
    ) -> FrameMasks:
        """Return the masks at `pts`, scaled to `frame_size`, except for those of `removed_ids`."""
        # A stream can change its resolution, while the plan stays in the first frame's pixels.
        scale_x = frame_size[0] / self._plan.source.width
        scale_y = frame_size[1] / self._plan.source.height
        masks, subjects, clear_boxes = [], [], []
        for sample, opacity in self._sample_tracks(pts):
            person, (x1, y1, x2, y2) = sample.person, sample.box
            box = (x1 * scale_x, y1 * scale_y, x2 * scale_x, y2 * scale_y)
            if person.kind == "clear":
                clear_boxes.append(box)
            elif not person.hidden:
                if person.kind == "face":
                    subjects.append(SubjectFace(person.id, self._shots.get_index(pts), box))
            elif person.id not in removed_ids:
                velocity = (
                    sample.velocity[0] * scale_x * self._pts_per_second,
                    sample.velocity[1] * scale_y * self._pts_per_second,
                )
                masks.append(self._build_mask(person, pts, box, velocity, opacity))
        return FrameMasks(masks, subjects, clear_boxes)

    def _build_mask(
        self, person: Person, pts: int, box: Box, velocity: tuple[float, float], opacity: float
    ) -> HeadMask:
        roll_degrees = _interpolate_roll(person, pts)
        if abs(roll_degrees) <= self._config.min_roll_degrees:
            roll_degrees = 0
        is_face = person.kind == "face"
        shape = build_mask_shape(box, is_face, velocity, roll_degrees, self._config.head_mask)
        sticker = person.sticker or self._options.sticker
        style = self._options.resolve_style(person)
        return HeadMask(shape, box, style, opacity, sticker, person.id)

    def _sample_tracks(self, pts: int) -> list[tuple[TrackSample, float]]:
        """Return the tracks that are active or fading at `pts`, each with its opacity."""
        samples = [(sample, 1.0) for sample in self._timeline.query(pts)]
        active_ids = {sample.person.id for sample, _ in samples}
        for keyframe, person in self._find_fading_endpoints(pts, pts):
            if person.id not in active_ids:
                opacity = 1 - abs(pts - keyframe[0]) / (self._fade_pts + 1)
                samples.append((TrackSample(person, keyframe[1:], (0, 0)), opacity))
        return samples

    def _find_fading_endpoints(self, first_pts: int, last_pts: int) -> list[_TrackEndpoint]:
        """Return the endpoints outside the range whose fade enters it without crossing a cut."""
        min_pts = max(first_pts - self._fade_pts, self._shots.get_bounds(first_pts)[0])
        max_pts = min(last_pts + self._fade_pts, self._shots.get_bounds(last_pts)[1])
        fading_out = _select_endpoints(self._track_ends, min_pts, first_pts - 1)
        return fading_out + _select_endpoints(self._track_starts, last_pts + 1, max_pts)


def _get_pts(endpoint: _TrackEndpoint) -> int:
    return endpoint.keyframe[0]


def _sort_endpoints(people: list[Person], keyframe_index: int) -> list[_TrackEndpoint]:
    """Return the keyframe at `keyframe_index` of every face track. Drawn regions do not fade."""
    endpoints = (
        _TrackEndpoint(track[keyframe_index], person)
        for person in people
        if person.kind == "face"
        for track in person.tracks
    )
    return sorted(endpoints, key=_get_pts)


def _select_endpoints(
    endpoints: list[_TrackEndpoint], first_pts: int, last_pts: int
) -> list[_TrackEndpoint]:
    start = bisect_left(endpoints, first_pts, key=_get_pts)
    return endpoints[start : bisect_right(endpoints, last_pts, key=_get_pts)]


def _interpolate_roll(person: Person, pts: int) -> float:
    """Return the roll in degrees, along the shorter arc, and constant beyond the last samples."""
    if not (rolls := person.leans):
        return 0
    index = bisect_left(rolls, (pts,))
    start_pts, start_degrees = rolls[max(index - 1, 0)]
    end_pts, end_degrees = rolls[min(index, len(rolls) - 1)]
    arc_degrees = _wrap_degrees(end_degrees - start_degrees)
    duration_pts = max(end_pts - start_pts, 1)
    return _wrap_degrees(start_degrees + arc_degrees * (pts - start_pts) / duration_pts)


def _wrap_degrees(degrees: float) -> float:
    return (degrees + 180) % 360 - 180
