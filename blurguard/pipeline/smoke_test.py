"""An end-to-end run on a few frames, which shows that the installed libraries work together."""

from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from blurguard.errors import SetupError
from blurguard.media.auxiliary_video import write_still_video
from blurguard.media.encoder_selection import EncodeOptions
from blurguard.media.photo import Photo
from blurguard.media.video import Video
from blurguard.media.writer import VideoJob, write_video
from blurguard.pipeline.analyze import analyze_media
from blurguard.pipeline.render_options import create_renderer
from blurguard.progress import discard_progress
from blurguard.settings import Settings

FRAME_COUNT = 5
MIN_MEAN_CHANGE_LEVELS = 5  # of 255; encoding alone changes less


def run_smoke_test(settings: Settings, face_image_path: Path) -> str:
    """Redact a video of `face_image_path` with the models in `settings`; return a summary.

    Raises `SetupError` if the face is not masked. No plan, correction or record is stored.
    """
    settings = replace(settings, everyone=True, style="solid")
    photo = Photo(face_image_path)
    image = next(photo.iter_frames()).to_bgr(photo.size)
    with TemporaryDirectory() as directory:
        source, output = Path(directory, "source.mp4"), Path(directory, "output.mp4")
        write_still_video(image, FRAME_COUNT, source)
        video = Video(source)
        plan = analyze_media(video, source, "", settings)
        renderer = create_renderer(video, plan, settings)
        job = VideoJob(video, FRAME_COUNT, renderer, renderer.modifies_range, discard_progress)
        write_video(job, output, "mp4", EncodeOptions("auto", "high", None, reencode=True))
        redacted = [frame.to_bgr(photo.size) for frame in Video(output).iter_frames()]
    if np.abs(np.subtract(redacted, image, dtype=float)).mean() < MIN_MEAN_CHANGE_LEVELS:
        raise SetupError("a plain face came out uncovered: reinstall BlurGuard")
    return f"decoded {FRAME_COUNT} frames, found and covered their face, and encoded them"
