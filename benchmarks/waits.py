"""Time the other operations that users wait for, on a short and a longer video and on photos.

    python benchmarks/waits.py ../shared WORK [CLIP]

Times cover whole commands, in seconds and as multiples of the reference transcode.
"""

import json
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

from timing import (
    BLURGUARD_COMMAND,
    ensure_looped_clip,
    ensure_media,
    start_process,
    time_command,
    time_reference_transcode,
)

DURATIONS_SECONDS = (5, 30)
MOVIEPY_SCRIPT = """
import sys
from moviepy import VideoFileClip
clip = VideoFileClip(sys.argv[1], audio=False)
if sys.argv[3] == "effect":
    from blurguard.moviepy import BlurGuard
    clip = clip.with_effects([BlurGuard()])
clip.write_videofile(sys.argv[2], preset="veryfast", ffmpeg_params=["-crf", "18"], logger=None)
"""


def time_review_startup(source: Path, work_directory: Path) -> float:
    """Return the seconds until `blurguard review` has served the analysis of `source`."""
    start_time = time.perf_counter()
    open_url = build_opener(ProxyHandler({})).open
    command = [*BLURGUARD_COMMAND, "review", source, "--no-browser"]
    with start_process(command, work_directory) as server:
        try:
            url = server.stdout.readline().split()[-1]
            while not json.load(open_url(f"{url}state"))["files"][0]["ready"]:
                time.sleep(0.02)
            open_url(f"{url}files/0").read()
            return time.perf_counter() - start_time
        finally:
            server.terminate()


def time_operations(source: Path, work_directory: Path) -> Iterator[tuple[str, float]]:
    """Yield the name and duration in seconds of each operation on the video `source`."""
    output_directory = work_directory / "out"
    run_command = [*BLURGUARD_COMMAND, "run", source, "-o", output_directory]
    run = time_command([*run_command, "--json"], work_directory)
    yield "run", run.seconds
    plan_path = json.loads(run.stdout)["files"][0]["plan"]
    arguments_by_name = {
        "verify": ["verify", output_directory / source.name, "--plan", plan_path],
        "export a matte": ["export", plan_path, "-o", output_directory / "matte.mov"],
        "export tracks": ["export", plan_path, "-o", output_directory / "tracks.csv"],
    }
    for name, arguments in arguments_by_name.items():
        command = [*BLURGUARD_COMMAND, *arguments]
        yield name, time_command(command, work_directory, clean=False, exit_codes=(0, 1)).seconds
    yield "open the review page", time_review_startup(source, work_directory)
    yield "run --thorough", time_command([*run_command, "--thorough"], work_directory).seconds
    for name, mode in (("MoviePy alone", "none"), ("MoviePy with the effect", "effect")):
        command = [sys.executable, "-c", MOVIEPY_SCRIPT, source, output_directory / "a.mp4", mode]
        yield name, time_command(command, work_directory).seconds


def print_row(name: str, seconds: float, reference_seconds: float) -> None:
    print(f"| {name} | {seconds:.1f} | {seconds / reference_seconds:.2f} |", flush=True)


def main(
    shared_directory: Path, work_directory: Path, clip_name: str = "mall-hidden-camera"
) -> None:
    os.environ["BLURGUARD_MODELS"] = str(shared_directory / "models")
    print("| Wait | Seconds | Ratio |\n|---|--:|--:|")
    clip_path = shared_directory / "footage" / f"{clip_name}.mp4"
    for duration_seconds in DURATIONS_SECONDS:
        source = ensure_looped_clip(clip_path, duration_seconds, work_directory)
        reference_seconds = time_reference_transcode(source, work_directory)
        for name, seconds in time_operations(source, work_directory):
            print_row(f"{name}, {duration_seconds} s", seconds, reference_seconds)
    photo = min((shared_directory / "stills").glob("*.jpg"))
    upscale = "-i", photo, "-vf", "scale=6000:4000"
    large_photo = ensure_media(work_directory / "large.jpg", *upscale, codec_options=("-q:v", 2))
    sources = {"one photo": photo, "24 megapixels": large_photo, "60 photos": photo.parent}
    for name, source in sources.items():
        reference_seconds = time_reference_transcode(source, work_directory)
        command = [*BLURGUARD_COMMAND, "run", source, "-o", work_directory / "out"]
        print_row(name, time_command(command, work_directory).seconds, reference_seconds)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), *sys.argv[3:])
