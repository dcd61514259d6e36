"""An interval index over the tracks of a plan's people."""

from bisect import bisect_right
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import accumulate

from blurguard.plan.schema import Person
from blurguard.plan.tracks import Keyframe, interpolate_box_and_velocity
from blurguard.utils.geometry import Box


@dataclass(frozen=True)
class TrackSample:
    """One track of a person, evaluated at one pts."""

    person: Person
    box: Box
    velocity: tuple[float, float]  # x and y, in pixels per pts
    track: list[Keyframe] = field(default_factory=list)


class Timeline:
    """The tracks of `people`, by pts. `query` is fastest in ascending order, as in rendering."""

    def __init__(self, people: Iterable[Person]) -> None:
        self._entries = [(track, person) for person in people for track in person.tracks]
        self._entries.sort(key=lambda entry: entry[0][0][0])
        self._start_pts = [track[0][0] for track, _ in self._entries]
        self._max_end_pts = list(accumulate((track[-1][0] for track, _ in self._entries), max))
        # The state of the sweep after the previous query.
        self._sweep_pts = float("-inf")
        self._started_count = 0
        self._active: list[tuple[list[Keyframe], Person]] = []

    def query(self, pts: int) -> list[TrackSample]:
        """Return a sample of every track that contains `pts`, in order of track start."""
        if pts < self._sweep_pts:
            self._started_count, self._active = 0, []
        started_count = bisect_right(self._start_pts, pts)
        candidates = self._active + self._entries[self._started_count : started_count]
        self._active = [(track, person) for track, person in candidates if track[-1][0] >= pts]
        self._sweep_pts, self._started_count = pts, started_count
        return [
            TrackSample(person, *interpolate_box_and_velocity(track, pts), track)
            for track, person in self._active
        ]

    def has_tracks_between(self, first_pts: int, last_pts: int) -> bool:
        """Return whether any track intersects [`first_pts`, `last_pts`]."""
        started_count = bisect_right(self._start_pts, last_pts)
        return started_count > 0 and self._max_end_pts[started_count - 1] >= first_pts
