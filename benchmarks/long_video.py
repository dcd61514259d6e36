"""Measure how time and memory scale with a crowd video's duration and the number of workers.

    python benchmarks/long_video.py ../shared WORK MINUTES... [--jobs N]... [--device NAME]

"Parent CPU" is the calling process's fraction of all CPU time: the part that workers cannot take.
"""

import argparse
import hashlib
import json
import os
import sys
from pathlib import Path

from timing import ensure_looped_clip, time_command, time_reference_transcode

from blurguard import Plan

PROCESS_SCRIPT = """
import blurguard, json, os, sys
source, output_directory, jobs, device = sys.argv[1:]
settings = blurguard.Settings(jobs=int(jobs) or None, device=device)
(result,) = blurguard.process(source, output_directory, settings)
times = os.times()
print(json.dumps(result.as_json() | {"parent_cpu_fraction": sum(times[:2]) / sum(times[:4])}))
"""


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("shared", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("minutes", type=float, nargs="+")
    parser.add_argument("--jobs", type=int, action="append", help="0 for the default")
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    os.environ["BLURGUARD_MODELS"] = str(args.shared / "models")
    crowd_path = args.shared / "footage" / "street-interview-night-crowd.mp4"
    print("| Minutes | Jobs | Transcode, s | Run, s | Ratio | Analyze, s | Render, s ", end="")
    print("| Parent CPU | Peak MB | People | People hash |\n|" + "--:|" * 11)
    for minutes in args.minutes:
        source = ensure_looped_clip(crowd_path, minutes * 60, args.work)
        reference_seconds = time_reference_transcode(source, args.work)
        for job_count in args.jobs or [0]:
            arguments = source, args.work / "out", job_count, args.device
            run = time_command([sys.executable, "-c", PROCESS_SCRIPT, *arguments], args.work)
            result = json.loads(run.stdout)
            assert not result["error"], result["error"]
            people = Plan.load(result["plan"]).people
            stage_seconds = result["seconds"]
            print(
                f"| {minutes:g} | {job_count or 'default'} | {reference_seconds:.1f} "
                f"| {run.seconds:.1f} | {run.seconds / reference_seconds:.2f} "
                f"| {stage_seconds['analyze']:.1f} | {stage_seconds['render']:.1f} "
                f"| {result['parent_cpu_fraction']:.1%} | {run.peak_megabytes:.0f} "
                f"| {len(people):,} | {hashlib.sha256(repr(people).encode()).hexdigest()[:8]} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
