"""The JPEG images that the page displays: thumbnails, thumbnail clips and rendered frames.

They can show hidden people, so they are kept in memory and never written to disk.
"""

from collections.abc import Iterable
from contextlib import closing
from threading import Lock
from typing import NamedTuple

import numpy as np

from blurguard.errors import MediaError
from blurguard.media.frame import Frame, MediaSource
from blurguard.pipeline.render_options import create_renderer
from blurguard.pipeline.thumbnails import encode_jpeg, iter_thumbnails, select_best_keyframe
from blurguard.plan.schema import Person
from blurguard.progress import FractionCallback, discard_progress
from blurguard.rendering.renderer import PlanRenderer
from blurguard.review.editor import Snapshot
from blurguard.review.serialization import compute_fingerprint
from blurguard.utils.geometry import fit_size

# The `.clip` animation in static/style.css depends on both.
CLIP_FRAMES = 16
CLIP_SECONDS = 2.0


class ThumbnailCache:
    """One file's thumbnails. A cache miss loads `batch_size` of them in one decoding pass."""

    def __init__(self, batch_size: int) -> None:
        self._batch_size = batch_size
        self._jpegs: dict[tuple[str, str], bytes] = {}
        self._lock = Lock()

    def prefetch(
        self,
        snapshot: Snapshot,
        people: Iterable[Person],
        on_progress: FractionCallback = discard_progress,
    ) -> None:
        """Load the thumbnails of those `people` that are not cached."""
        missing = [person for person in people if _make_key(snapshot, person) not in self._jpegs]
        thumbnails = iter_thumbnails(snapshot.source.media, snapshot.plan.source, missing)
        for index, (person, image) in enumerate(thumbnails):
            self._jpegs[_make_key(snapshot, person)] = encode_jpeg(image)
            on_progress(index / len(missing))

    def get_jpeg(self, snapshot: Snapshot, person: Person) -> bytes | None:
        """Return the thumbnail of `person`, or None if its frame cannot be decoded."""
        key, people = _make_key(snapshot, person), snapshot.plan.people
        if key not in self._jpegs:
            with self._lock:
                if key not in self._jpegs:
                    index = [other.id for other in people].index(person.id)
                    self.prefetch(snapshot, people[index : index + self._batch_size])
        return self._jpegs.get(key)


def _make_key(snapshot: Snapshot, person: Person) -> tuple[str, str]:
    return snapshot.source.sha256, compute_fingerprint(person)


def render_clip(snapshot: Snapshot, person: Person) -> bytes | None:
    """Return a JPEG strip of `CLIP_FRAMES` thumbnails around the best keyframe of `person`.

    Return None if no frame can be decoded.
    """
    source = snapshot.plan.source
    best_pts = select_best_keyframe(person, source)[0]
    duration = source.to_pts_duration(CLIP_SECONDS)
    track = next(track for track in person.tracks if track[0][0] <= best_pts <= track[-1][0])
    start = max(min(best_pts - duration // 2, track[-1][0] - duration), track[0][0])
    end = min(start + duration, track[-1][0])
    # A thumbnail is taken at `Person.clearest`, so each frame gets its own copy of the person.
    copies = [
        person.model_copy(update={"clearest": start + (end - start) * index // (CLIP_FRAMES - 1)})
        for index in range(CLIP_FRAMES)
    ]
    images = [image for _, image in iter_thumbnails(snapshot.source.media, source, copies)]
    if not images:
        return None
    return encode_jpeg(np.hstack(images + images[-1:] * (CLIP_FRAMES - len(images))))


def decode_frame(media: MediaSource, pts: int, step: int = 0) -> Frame:
    """Return the frame displayed at `pts`, or the next one if `step` is positive.

    Only timestamps are used, so this is exact for a variable frame rate.
    """
    displayed_frame = None
    with closing(media.iter_frames(pts)) as frames:
        for frame in frames:
            if frame.pts > pts:
                return frame if step > 0 or displayed_frame is None else displayed_frame
            displayed_frame = frame
    if displayed_frame is None:
        raise MediaError("has no frame at that time")
    return displayed_frame


class RenderedFrame(NamedTuple):
    jpeg: bytes
    pts_offset: int  # from the first frame


class FrameRenderer:
    """Renders single frames with the output's own renderer, downscaled to `max_area_px`.

    Only one `PlanRenderer` is cached, as one that inpaints is large and slow to create.
    """

    def __init__(self, max_area_px: int) -> None:
        self._max_area_px = max_area_px
        self._renderer: PlanRenderer | None = None
        self._renderer_snapshot: Snapshot | None = None
        self._lock = Lock()

    def render(
        self,
        snapshot: Snapshot,
        pts_offset: int,
        step: int,
        apply_masks: bool,
        on_progress: FractionCallback,
    ) -> RenderedFrame:
        """Return the frame `step` frames (-1, 0 or 1) from the one displayed at `pts_offset`.

        With a `step` of -1, `pts_offset` must be a frame's exact timestamp.
        """
        media, plan = snapshot.source.media, snapshot.plan
        frame = decode_frame(media, plan.source.start + pts_offset + min(step, 0), step)
        if apply_masks:
            with self._lock:
                if self._renderer is None or self._renderer_snapshot is not snapshot:
                    self._close_renderer()
                    self._renderer = create_renderer(media, plan, snapshot.settings, on_progress)
                    self._renderer_snapshot = snapshot
                self._renderer.render_frame(frame)
        image = frame.to_bgr(fit_size(plan.source.size, self._max_area_px))
        return RenderedFrame(encode_jpeg(image), frame.pts - plan.source.start)

    def close(self) -> None:
        with self._lock:
            self._close_renderer()

    def _close_renderer(self) -> None:
        if self._renderer:
            self._renderer.close()
        self._renderer = self._renderer_snapshot = None
