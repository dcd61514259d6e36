"""BlurGuard as a MoviePy 2 effect: `clip.with_effects([BlurGuard()])`."""

from collections.abc import Set
from dataclasses import dataclass, field, replace
from fractions import Fraction
from math import ceil, floor
from pathlib import Path
from threading import Lock
from typing import Any

import numpy as np
from moviepy import Effect, VideoClip

from blurguard.errors import UsageError
from blurguard.media.frame import ArrayFrame, Frames
from blurguard.pipeline.analyze import analyze_media
from blurguard.pipeline.render_options import create_renderer
from blurguard.plan.plan import Plan
from blurguard.settings import Settings
from blurguard.utils.arguments import check_type
from blurguard.utils.geometry import Array

DEFAULT_FRAMES_PER_SECOND = 30  # for clips without a frame rate, such as an `ImageClip`


class _ClipSource:
    """A `MediaSource` for a clip as MoviePy renders it, after every trim, resize and composite."""

    pixel_aspect = 1.0
    time_base = Fraction(1, 90000)

    def __init__(self, clip: VideoClip) -> None:
        if clip.duration is None:
            raise UsageError("the clip needs a duration: call with_duration first")
        self.duration_seconds = float(clip.duration)
        self.size = tuple(clip.size)
        self._clip = clip
        self._frame_rate = getattr(clip, "fps", None) or DEFAULT_FRAMES_PER_SECOND
        self._frame_count = max(ceil(self.duration_seconds * self._frame_rate - 1e-6), 1)
        self._lock = Lock()  # MoviePy's readers are not thread-safe, and inpainting prefetches

    def iter_frames(self, seek_pts: int | None = None) -> Frames:
        """Yield every frame from the first. `seek_pts` is only a hint, and is ignored."""
        for index in range(self._frame_count):
            yield self.read_frame(index / self._frame_rate)

    def read_frame(self, seconds: float) -> ArrayFrame:
        """Return a writable copy of the frame at `seconds`."""
        with self._lock:
            pixels = np.array(self._clip.get_frame(seconds), np.uint8)
        return ArrayFrame(self._to_pts(seconds), pixels)

    def list_mask_pts(self, seconds: float, cuts: Set[int]) -> list[int]:
        """Return the pts whose masks apply to the frame at `seconds`.

        Between two analyzed frames that one of `cuts` separates, the frame may belong to either
        shot, so it takes the masks of both.
        """
        position = min(max(seconds * self._frame_rate, 0), self._frame_count - 1)
        previous_pts, pts, next_pts = (
            self._to_pts(index / self._frame_rate)
            for index in (floor(position), position, ceil(position))
        )
        if pts in (previous_pts, next_pts) or next_pts not in cuts:
            return [pts]
        return [previous_pts, next_pts]

    def _to_pts(self, seconds: float) -> int:
        return round(seconds / self.time_base)


@dataclass
class BlurGuard(Effect):
    """The effect that hides passers-by according to `settings`."""

    settings: Settings = field(default_factory=Settings)

    def __post_init__(self) -> None:
        if isinstance(self.settings, Plan):
            raise UsageError(
                "BlurGuard takes Settings, not a Plan, because it analyzes the clip itself: "
                "use blurguard.render(plan) to apply a plan"
            )
        check_type("settings", self.settings, Settings)

    def apply(self, clip: VideoClip) -> VideoClip:
        """Analyze the whole `clip`, and return a clip that redacts each frame on demand."""
        check_type("clip", clip, VideoClip)
        source = _ClipSource(clip)
        plan = analyze_media(source, Path(), "", self.settings)
        renderer = create_renderer(source, plan, self.settings)
        cuts = set(plan.cuts)

        def redact_frame(_get_frame: Any, seconds: float) -> Array:
            frame = source.read_frame(seconds)
            for pts in source.list_mask_pts(seconds, cuts):
                renderer.render_frame(replace(frame, pts=pts))
            return frame.pixels

        return clip.transform(redact_frame)
