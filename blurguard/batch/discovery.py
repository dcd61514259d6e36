"""Expanding input paths into jobs, each a source file and its output path."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from blurguard.errors import UsageError, describe_cause
from blurguard.media import formats
from blurguard.pipeline.outputs import (
    OUTPUT_MARKER,
    Batch,
    Job,
    check_output_suffix,
    create_job,
    is_output_file_path,
)
from blurguard.settings import Codec
from blurguard.utils.filesystem import (
    get_file_id,
    is_directory,
    is_file,
    normalize_path,
    resolve_path,
)


@dataclass(frozen=True)
class DiscoveredFiles:
    jobs: list[Job]
    ignored_files: list[Path]  # files in input directories that hold no video or photo


def discover_jobs(inputs: Sequence[Path], destination: Path | None, codec: Codec) -> list[Job]:
    """Return the jobs of `discover_files`."""
    return discover_files(inputs, destination, codec).jobs


def discover_files(
    inputs: Sequence[Path], destination: Path | None, codec: Codec
) -> DiscoveredFiles:
    """Return a job for each file in `inputs`, and for each media file under its directories.

    `destination` is an output file, an output directory, or None for outputs beside the inputs.
    `codec` decides their suffixes. A job whose output would clash has a `rejection_reason`.
    """
    inputs = list(dict.fromkeys(inputs))
    if destination:
        _check_destination(inputs, destination)
    jobs: list[Job] = []
    ignored_files: list[Path] = []
    for input_path in inputs:
        if is_directory(input_path):
            discovered = _discover_directory(input_path, destination, codec, len(inputs) > 1)
            jobs += discovered.jobs
            ignored_files += discovered.ignored_files
        else:
            jobs.append(create_job(input_path, destination, codec))
    batch = Batch(frozenset(normalize_path(job.source) for job in jobs if is_file(job.source)))
    jobs = [replace(job, batch=batch) for job in dict.fromkeys(jobs)]
    return DiscoveredFiles(_reject_conflicts(jobs), ignored_files)


def _check_destination(inputs: list[Path], destination: Path) -> None:
    if is_output_file_path(destination):
        if len(inputs) > 1 or any(map(is_directory, inputs)):
            raise UsageError(
                f"{destination} names one file, so it cannot receive several: give a folder"
            )
        if inputs and (formats.is_photo(inputs[0]) or formats.is_video(inputs[0])):
            check_output_suffix(inputs[0], destination)
    elif get_file_id(destination) and not is_directory(destination):
        raise UsageError(f"{destination} is neither a folder nor named as a video or photo")


def _discover_directory(
    input_directory: Path, destination: Path | None, codec: Codec, has_other_inputs: bool
) -> DiscoveredFiles:
    # Not `resolve`, so that a symbolic link keeps its own name.
    absolute_input = Path(os.path.abspath(input_directory))  # noqa: PTH100
    output_root = destination or absolute_input.parent / (absolute_input.name + OUTPUT_MARKER)
    if resolve_path(output_root) == resolve_path(input_directory):
        raise UsageError(f"the output folder is the input folder, {input_directory}")
    output_directory = output_root
    if destination and has_other_inputs:
        output_directory = output_root / absolute_input.name
    excluded = {resolve_path(output_root)} - set(resolve_path(input_directory).parents)
    sources, errors = _walk_directory(input_directory, excluded | {resolve_path(output_directory)})
    jobs, ignored_files = [], []
    for source in sources:
        # An unreadable file could be media, so it gets a job, which fails and names it.
        if formats.has_visual_content(source) or _is_unreadable_file(source):
            parent = output_directory / source.parent.relative_to(input_directory)
            output = parent / formats.build_output_name(source, codec)
            jobs.append(Job(source, output, output_directory=output_root))
        else:
            ignored_files.append(source)
    jobs += [
        Job(Path(error.filename), output_directory, f"cannot be read: {describe_cause(error)}")
        for error in errors
    ]
    return DiscoveredFiles(jobs, ignored_files)


def _walk_directory(root: Path, excluded: set[Path]) -> tuple[list[Path], list[OSError]]:
    """Return the files under `root`, and an error for each directory that cannot be listed."""
    files: list[Path] = []
    errors: list[OSError] = []
    visited = set(excluded)
    for parent, directory_names, file_names in os.walk(
        root, onerror=errors.append, followlinks=True
    ):
        directory = Path(parent)
        visited.add(resolve_path(directory))
        directory_names[:] = sorted(
            name
            for name in directory_names
            if _is_input_name(name) and resolve_path(directory / name) not in visited
        )
        files += [directory / name for name in sorted(file_names) if _is_input_name(name)]
    return files, errors


def _is_input_name(name: str) -> bool:
    """Exclude hidden files, such as macOS's `._clip.mp4`, and BlurGuard's outputs."""
    is_output = name.endswith(OUTPUT_MARKER) or Path(name).stem.endswith(OUTPUT_MARKER)
    return not (name.startswith(".") or is_output)


def _is_unreadable_file(path: Path) -> bool:
    return is_file(path) and not os.access(path, os.R_OK)


def _reject_conflicts(jobs: list[Job]) -> list[Job]:
    """Return `jobs`, rejecting those whose output is a source or another job's output."""
    sources_by_id = {get_file_id(job.source): job.source for job in jobs}
    sources_by_id.pop(None, None)
    output_counts = Counter(normalize_path(job.output) for job in jobs if not job.rejection_reason)

    def find_conflict(job: Job) -> str | None:
        if source := sources_by_id.get(get_file_id(job.output)):
            return f"its output would overwrite the source {source}"
        if output_counts[normalize_path(job.output)] > 1:
            return f"its output {job.output} would be shared with another input"
        return None

    return [
        replace(job, rejection_reason=job.rejection_reason or find_conflict(job)) for job in jobs
    ]
