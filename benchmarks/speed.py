"""Time whole runs against the reference transcode and against any installed peer tools.

    python benchmarks/speed.py ../shared WORK [--seed N] [--clips N] [--repeat N] [--peers FOLDER]
                               [--only WORD]... [--option=--device=cuda]...

It times random clips of at least 720p and 8 s, then two smaller ones, then the special cases.
FOLDER holds a virtual environment for each peer, named deface, blurry or openscrub.
"""

import argparse
import json
import os
import random
import statistics
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import cv2
from timing import BLURGUARD_COMMAND, ensure_media, time_command, time_reference_transcode

from blurguard.media.source import open_media

MIN_SHORT_SIDE_PX = 720
MIN_CLIP_SECONDS = 8
SMALL_CLIP_COUNT = 2
PHONE_CODEC_OPTIONS = ("-c:v", "libx264", "-preset", "superfast", "-bf", 0, "-g", 25, "-b:v", "16M")
HDR_CODEC_OPTIONS = (
    *("-c:v", "libx265", "-preset", "superfast", "-b:v", "10M", "-x265-params", "log-level=none"),
    *("-pix_fmt", "yuv420p10le", "-colorspace", "bt2020nc", "-color_primaries", "bt2020"),
    *("-color_trc", "arib-std-b67"),
)
API_SCRIPT = """
import blurguard, json, sys
print(json.dumps({"files": [result.as_json() for result in blurguard.process(*sys.argv[1:])]}))
"""
# By program name: its arguments for a source and an output path.
PEER_ARGUMENTS = {
    "deface": lambda source, output: [source, "-k", "-o", output],
    "blurry": lambda source, output: [source, "-o", output.parent, "--keep-audio"],
    "openscrub": lambda source, output: [
        *(source, "-o", output),
        *("--categories", "face", "--dense-faces"),
    ],
}


@dataclass(frozen=True)
class Case:
    name: str
    source: Path
    options: tuple[str, ...] = ()
    use_api: bool = False
    compare_peers: bool = False


def sample_cases(shared_directory: Path, seed: int, count: int) -> tuple[list[Case], list[Case]]:
    """Return `count` large clips and the small ones, drawn with `seed` from `shared_directory`."""
    paths = sorted((shared_directory / "footage").glob("*.mp4"))
    random.Random(seed).shuffle(paths)
    large_cases, small_cases = [], []
    for path in paths:
        media = open_media(path)
        if media.duration_seconds >= MIN_CLIP_SECONDS:
            short_side_px = min(media.size)
            cases = large_cases if short_side_px >= MIN_SHORT_SIDE_PX else small_cases
            cases.append(Case(f"{path.stem}, {short_side_px}p", path, compare_peers=True))
    return large_cases[:count], small_cases[:SMALL_CLIP_COUNT]


def iter_special_cases(shared_directory: Path, work_directory: Path) -> Iterator[Case]:
    """Yield the fixed cases, generating their inputs in `work_directory`."""
    crowd = shared_directory / "footage" / "street-interview-night-crowd.mp4"
    yield Case("the crowd", crowd)
    yield Case("the crowd through the API", crowd, use_api=True)
    photo = work_directory / "still.png"
    cv2.imwrite(str(photo), cv2.VideoCapture(str(crowd)).read()[1][100:600, 480:740])
    yield Case("the crowd, keep one person", crowd, ("--keep", str(photo)))
    yield Case("the crowd, hide one person", crowd, ("--hide", str(photo)))
    walkway = "-i", shared_directory / "footage" / "opera-house-walkway.mp4"
    looped = "-stream_loop", 1, *walkway
    phone = ensure_media(work_directory / "phone.mp4", *looped, codec_options=PHONE_CODEC_OPTIONS)
    yield Case("a phone's 1080p", phone)
    hdr = ensure_media(work_directory / "hdr.mov", *looped, codec_options=HDR_CODEC_OPTIONS)
    yield Case("HDR, 1080p", hdr)
    yield Case("4K", ensure_media(work_directory / "4k.mp4", *walkway, "-vf", "scale=3840:2160"))
    no_people = "-stream_loop", 9, "-i", shared_directory / "camera-files" / "android-gps.mp4"
    yield Case("nobody, 1080p", ensure_media(work_directory / "clean.mp4", *no_people))
    sample = "-stream_loop", 1, "-i", Path(__file__).parents[1] / "samples" / "launch-pad.mp4"
    sample_720p = ensure_media(work_directory / "sample.mp4", *sample, "-vf", "scale=1280:720")
    yield Case("the sample at 720p, inpaint", sample_720p, ("--style", "inpaint"))


def measure_case(case: Case, args: argparse.Namespace) -> float:
    """Print the table row of `case`, and return its run time over the reference transcode's."""
    output_directory = args.work / "out"
    if case.use_api:
        command = [sys.executable, "-c", API_SCRIPT, case.source, output_directory]
    else:
        options = "-o", output_directory, "--json", *case.options, *args.option
        command = [*BLURGUARD_COMMAND, "run", case.source, *options]
    # Each run is paired with a transcode, because a shared machine's speed drifts.
    pairs = [
        (time_reference_transcode(case.source, args.work), time_command(command, args.work))
        for _ in range(args.repeat)
    ]
    pairs.sort(key=lambda pair: pair[1].seconds / pair[0])
    reference_seconds, run = pairs[args.repeat // 2]
    (result,) = json.loads(run.stdout)["files"]
    speedups = []
    for name, build_arguments in PEER_ARGUMENTS.items():
        if (
            case.compare_peers
            and args.peers
            and (program := args.peers / name / "bin" / name).exists()
        ):
            arguments = build_arguments(case.source, output_directory / case.source.name)
            peer_run = time_command([program, *arguments], args.work)
            speedups.append(f"{name} {peer_run.seconds / run.seconds:.1f}")
    ratio, stage_seconds = run.seconds / reference_seconds, result["seconds"]
    print(
        f"| {case.name} | {reference_seconds:.1f} | {run.seconds:.1f} | {ratio:.2f} "
        f"| {stage_seconds.get('analyze', 0):.1f} | {stage_seconds.get('render', 0):.1f} "
        f"| {result['copied_frames'] / result['frames']:.0%} | {run.peak_megabytes:.0f} "
        f"| {', '.join(speedups)} |",
        flush=True,
    )
    return ratio


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("shared", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--clips", type=int, default=10)
    parser.add_argument("--repeat", type=int, default=1, help="take the median of this many")
    parser.add_argument("--peers", type=Path)
    parser.add_argument("--only", action="append", default=[])
    parser.add_argument("--option", action="append", default=[], help="for `blurguard run`")
    args = parser.parse_args()
    args.work.mkdir(parents=True, exist_ok=True)
    os.environ["BLURGUARD_MODELS"] = str(args.shared / "models")

    def measure_cases(cases: Iterable[Case]) -> list[float]:
        selected = (case for case in cases if any(word in case.name for word in args.only or [""]))
        return [measure_case(case, args) for case in selected]

    print("| Case | Transcode, s | Run, s | Ratio | Analyze, s | Render, s | Copied ", end="")
    print("| Peak MB | Speedup over peers |\n|---|" + "--:|" * 7 + "---|")
    large_cases, small_cases = sample_cases(args.shared, args.seed, args.clips)
    if ratios := measure_cases(large_cases):
        print(f"| median {statistics.median(ratios):.2f}, worst {max(ratios):.2f} |")
    measure_cases(small_cases)
    measure_cases(iter_special_cases(args.shared, args.work))


if __name__ == "__main__":
    main()
