"""Generate the images in the README and the docs from the sample video.

python samples/make_doc_images.py
"""

import tempfile
from itertools import islice
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

import blurguard
from blurguard.media.source import open_media

SAMPLE_PATH = Path(__file__).with_name("launch-pad.mp4")
DOCS_DIRECTORY = Path(__file__).parents[1] / "docs"
FRAME_INDEX = 34
TILE_SIZE_PX = (640, 360)
BORDER_PX = 3


def draw_tile(video_path: Path, caption: str) -> np.ndarray:
    """Return one frame of the video at `video_path` in RGB, with `caption` and a white border."""
    frame = next(islice(open_media(video_path).iter_frames(), FRAME_INDEX, None))
    image = Image.fromarray(frame.to_bgr(TILE_SIZE_PX)[..., ::-1])
    draw, font = ImageDraw.Draw(image, "RGBA"), ImageFont.load_default(20)
    draw.rounded_rectangle((12, 12, 36 + draw.textlength(caption, font), 46), 8, (0, 0, 0, 150))
    draw.text((24, 17), caption, font=font)
    return np.pad(image, ((BORDER_PX,) * 2, (BORDER_PX,) * 2, (0, 0)), constant_values=255)


def main() -> None:
    plan, work_directory = blurguard.analyze(SAMPLE_PATH), Path(tempfile.mkdtemp())
    styles = "blur", "pixelate", "solid", "sticker", "inpaint"
    settings_by_caption = {style: blurguard.Settings(style=style) for style in styles}
    settings_by_caption["blur, whole body"] = blurguard.Settings(cover="body")
    outputs = {
        caption: blurguard.render(plan, work_directory / caption, settings).output
        for caption, settings in settings_by_caption.items()
    }
    pair = np.hstack([draw_tile(SAMPLE_PATH, "before"), draw_tile(outputs["blur"], "after")])
    Image.fromarray(pair).save(DOCS_DIRECTORY / "before-after.jpg", quality=90)
    tiles = [draw_tile(output, caption) for caption, output in outputs.items()]
    grid = np.vstack([np.hstack(tiles[index : index + 2]) for index in range(0, len(tiles), 2)])
    Image.fromarray(grid).save(DOCS_DIRECTORY / "styles.jpg", quality=90)


if __name__ == "__main__":
    main()
