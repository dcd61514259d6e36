"""Face thumbnails of the people in a plan."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import closing

import cv2
import numpy as np

from blurguard.detection.preprocessing import brighten_image, compute_analysis_size, crop_square
from blurguard.errors import MediaError
from blurguard.media.frame import Frame, Frames, MediaSource, iter_frames_at
from blurguard.plan.schema import Person, SourceInfo
from blurguard.plan.tracks import Keyframe, interpolate_keyframe
from blurguard.utils.geometry import (
    Array,
    compute_box_dimensions,
    compute_box_scale,
    compute_box_sizes,
    compute_centers,
    compute_fraction_inside,
)

logger = logging.getLogger(__name__)

THUMBNAIL_SIDE_PX = 160
CROP_SIDE_FACE_SIZES = 1.9
OUTLINE_RADIUS_FACE_SIZES = 0.6
OUTLINE_COLOR = (255, 255, 255)


def select_best_keyframe(person: Person, source: SourceInfo) -> Keyframe:
    """Return the (pts, x1, y1, x2, y2) at which `person` is most recognizable in `source`.

    That is at `person.clearest`, unless an edit has removed that time from the person's tracks.
    Otherwise it is the largest box at the midpoint of a track, favoring those inside the frame.
    """
    pts = person.clearest
    for track in person.tracks:
        if pts is not None and track[0][0] <= pts <= track[-1][0]:
            return interpolate_keyframe(track, pts)
    midpoints = [
        interpolate_keyframe(track, (track[0][0] + track[-1][0]) // 2) for track in person.tracks
    ]
    boxes = np.array(midpoints)[:, 1:]
    scores = compute_box_sizes(boxes) * compute_fraction_inside(boxes, source.size) ** 3
    return midpoints[int(scores.argmax())]


class _BestFrameIndex:
    """Each person's best box, in analysis-size pixels, indexed by its pts."""

    def __init__(self, media: MediaSource, source: SourceInfo, people: Iterable[Person]) -> None:
        self._analysis_size = compute_analysis_size(media)
        box_scale = compute_box_scale(source.size, self._analysis_size)
        self.boxes_by_pts: dict[int, list[tuple[Person, Array]]] = defaultdict(list)
        for person in people:
            pts, *box = select_best_keyframe(person, source)
            self.boxes_by_pts[pts].append((person, box_scale * box))

    def iter_matches(self, pts: int, frame: Frame) -> Iterator[tuple[Person, Array, Array]]:
        if entries := self.boxes_by_pts.get(pts):
            image = frame.to_bgr(self._analysis_size)
            yield from ((person, image, box) for person, box in entries)


def iter_best_images(
    media: MediaSource, source: SourceInfo, people: Iterable[Person]
) -> Iterator[tuple[Person, Array, Array]]:
    """Yield (person, image, box) for each of `people`, in order of their best keyframes' pts.

    The image is the (H, W, 3) BGR frame of `media` at analysis size, and the box is in its pixels.
    """
    index = _BestFrameIndex(media, source, people)
    for pts, frame in iter_frames_at(media, sorted(index.boxes_by_pts)):
        yield from index.iter_matches(pts, frame)


def iter_thumbnails(
    media: MediaSource, source: SourceInfo, people: Iterable[Person]
) -> Iterator[tuple[Person, Array]]:
    """Yield each of `people` with a square BGR thumbnail, in the order of `iter_best_images`."""
    for person, image, box in iter_best_images(media, source, people):
        yield person, _crop_thumbnail(image, box)


class ThumbnailCollector:
    """Collects JPEG thumbnails of `people` from the frames that a render decodes anyway."""

    def __init__(self, media: MediaSource, source: SourceInfo, people: list[Person]) -> None:
        self._media = media
        self._source = source
        self._index = _BestFrameIndex(media, source, people)
        self._jpegs: dict[int, bytes] = {}

    def observe_frames(self, frames: Frames) -> Frames:
        """Yield `frames` unchanged, cropping thumbnails from them."""
        with closing(frames):
            for frame in frames:
                for person, image, box in self._index.iter_matches(frame.pts, frame):
                    self._jpegs[person.id] = encode_jpeg(_crop_thumbnail(image, box))
                yield frame

    def collect_jpegs(self, people: list[Person]) -> dict[int, bytes]:
        """Return the thumbnails by person id, decoding frames for any of `people` who have none."""
        jpegs = dict(self._jpegs)
        missing = [person for person in people if person.id not in jpegs]
        try:
            for person, thumbnail in iter_thumbnails(self._media, self._source, missing):
                jpegs[person.id] = encode_jpeg(thumbnail)
        except MediaError as error:  # the output stands even if the source's drive is then ejected
            logger.info("%s: some thumbnails are missing: %s", self._source.path, error)
        return jpegs


def _crop_thumbnail(image: Array, box: Array) -> Array:
    """The face is outlined, because the crop may contain another face too."""
    dimensions = compute_box_dimensions(box)
    crop_side = CROP_SIDE_FACE_SIZES * dimensions.max()
    crop = crop_square(image, compute_centers(box), crop_side, THUMBNAIL_SIDE_PX)
    radii = dimensions / crop_side * THUMBNAIL_SIDE_PX * OUTLINE_RADIUS_FACE_SIZES
    axes = np.round(radii).astype(int).tolist()
    center = THUMBNAIL_SIDE_PX // 2, THUMBNAIL_SIDE_PX // 2
    thumbnail = brighten_image(crop).copy()
    return cv2.ellipse(thumbnail, center, axes, 0, 0, 360, OUTLINE_COLOR, 1, cv2.LINE_AA)


def encode_jpeg(image: Array) -> bytes:
    """Return the (H, W, 3) BGR `image` as a JPEG."""
    return bytes(cv2.imencode(".jpg", image)[1])
