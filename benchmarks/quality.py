"""Compare each output's size, and its PSNR outside the masks, with a CRF 18 transcode.

python benchmarks/quality.py SOURCES WORK
"""

import subprocess
import sys
from pathlib import Path

import av
import numpy as np
from timing import REFERENCE_CODEC_OPTIONS, build_ffmpeg_command

import blurguard
from blurguard.media.source import open_media
from blurguard.pipeline.render_options import create_renderer
from blurguard.rendering.renderer import PlanRenderer

FRAME_STRIDE = 5


def compute_luma_psnr(source: Path, output: Path, renderer: PlanRenderer) -> float:
    """Return the luma PSNR in dB of `output` against `source`, outside `renderer`'s masks."""
    squared_errors = []
    output_frames = av.open(str(output)).decode(video=0)
    frame_pairs = zip(open_media(source).iter_frames(), output_frames, strict=False)
    for index, (frame, output_frame) in enumerate(frame_pairs):
        if index % FRAME_STRIDE:
            continue
        source_luma = np.float32(frame.av_frame.to_ndarray(format="gray"))
        output_luma = np.float32(output_frame.to_ndarray(format="gray"))
        if output_luma.shape != source_luma.shape:  # FFmpeg applied the display rotation
            output_luma = np.rot90(output_luma, -frame.av_frame.rotation // 90)
        error = frame.orientation.get_upright_view(source_luma - output_luma)
        squared_errors.append(np.mean(error[renderer.render_matte(frame.pts) == 0] ** 2))
    return 10 * np.log10(255**2 / max(np.mean(squared_errors), 1e-4))


def main(sources: Path, work_directory: Path) -> None:
    transcode = work_directory / "transcode.mkv"
    options = *REFERENCE_CODEC_OPTIONS, "-sn", "-vsync", "passthrough"
    for result in blurguard.process(sources, work_directory / "out"):
        source = result.source
        subprocess.run(build_ffmpeg_command("-i", source, *options, transcode), check=True)
        plan = blurguard.Plan.load(result.plan)
        renderer = create_renderer(open_media(source), plan, blurguard.Settings(style="solid"))
        max_bytes = max(1.5 * source.stat().st_size, transcode.stat().st_size)
        print(
            f"{source.stem:34}size {result.output.stat().st_size / max_bytes:.2f} of the limit; "
            f"{compute_luma_psnr(source, result.output, renderer):.1f} dB against the transcode's "
            f"{compute_luma_psnr(source, transcode, renderer):.1f}",
            flush=True,
        )


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
