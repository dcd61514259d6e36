"""Looking up shots by presentation timestamp (pts)."""

from bisect import bisect_right
from collections.abc import Iterable


class ShotIntervals:
    """The shots of a video that runs from `start_pts` to `end_pts`, both inclusive.

    `cuts` holds the first pts of every shot except the first.
    """

    def __init__(self, start_pts: int, cuts: Iterable[int], end_pts: int) -> None:
        self._start_pts = start_pts
        self._cuts = sorted(cuts)
        self._end_pts = end_pts

    def __len__(self) -> int:
        return len(self._cuts) + 1

    def get_index(self, pts: int) -> int:
        """Return the index of the shot that contains `pts`."""
        return bisect_right(self._cuts, pts)

    def get_indices(self, first_pts: int, last_pts: int) -> range:
        """Return the indexes of the shots that intersect [`first_pts`, `last_pts`]."""
        return range(self.get_index(first_pts), self.get_index(last_pts) + 1)

    def get_bounds(self, pts: int) -> tuple[int, int]:
        """Return the first and last pts, inclusive, of the shot that contains `pts`."""
        index = self.get_index(pts)
        first_pts = self._cuts[index - 1] if index else self._start_pts
        last_pts = self._cuts[index] - 1 if index < len(self._cuts) else self._end_pts
        return first_pts, last_pts
