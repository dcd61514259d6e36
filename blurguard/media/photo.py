"""Reads and writes JPEG, PNG, WebP and HEIF photos, as media sources of one frame."""

import io
import warnings
from dataclasses import dataclass, field
from fractions import Fraction
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import pillow_heif
from PIL import ExifTags, Image, JpegImagePlugin, PngImagePlugin

from blurguard.errors import MediaError, describe_cause
from blurguard.media.alpha import clear_transparent_pixels
from blurguard.media.bitstream.spherical import extract_panorama_xmp
from blurguard.media.frame import ArrayFrame, Frames, Orientation, Renderer
from blurguard.media.images import encode_image
from blurguard.settings import Quality
from blurguard.utils.filesystem import FileMonitor
from blurguard.utils.geometry import Array, Size, get_image_size

MAX_PHOTO_PIXELS = 170_000_000  # just under Pillow's decompression bomb limit
TOO_LARGE_MESSAGE = f"is past the limit of {MAX_PHOTO_PIXELS // 10**6} megapixels"
MAX_PHOTO_SIDE_PX = 65535  # a longer side would be downscaled too far for face detection
MAX_SIDE_PX_BY_FORMAT = {"JPEG": 65500, "WEBP": 16383}  # the limits of libjpeg and libwebp
LOSSY_QUALITY = {"small": 80, "high": 92, "master": 100}  # JPEG and WebP
HEIF_QUALITY = {"small": 55, "high": 70, "master": 90}
EXIF_ORIENTATIONS = {
    2: Orientation(flip_x=True),
    3: Orientation(flip_x=True, flip_y=True),
    4: Orientation(flip_y=True),
    5: Orientation(transposed=True),
    6: Orientation(transposed=True, flip_x=True),
    7: Orientation(transposed=True, flip_x=True, flip_y=True),
    8: Orientation(transposed=True, flip_y=True),
}
PNG_COLOR_CHUNKS = (b"gAMA", b"cHRM", b"sRGB", b"cICP")
PNG_XMP_PREFIX = b"XML:com.adobe.xmp" + bytes(5)  # the keyword; no compression or language
PNG_BIT_DEPTH_OFFSET = 24
PNG_IHDR_END_OFFSET = 33
WEBP_LOSSLESS_SEARCH_BYTES = 4096  # searched for the VP8L chunk
# Keys of the `info` dictionaries of Pillow and pillow_heif.
METADATA_KEYS = ("exif", "xmp", "comment", "photoshop", "metadata")
AUXILIARY_IMAGE_KEYS = ("mp", "depth_images", "aux", "thumbnails")
COPIED_HEIF_KEYS = (
    "icc_profile",
    "icc_profile_type",
    "nclx_profile",
    "chroma",
    "pixel_aspect_ratio",
    "content_light_level",
    "mastering_display_colour_volume",
    "ambient_viewing_environment",
    "nominal_diffuse_white_luminance",
)
NCLX_FIELDS = (
    "color_primaries",
    "transfer_characteristics",
    "matrix_coefficients",
    "full_range_flag",
)


@dataclass(frozen=True)
class _DecodedPhoto:
    pixels: Array  # as `ArrayFrame.pixels`
    image_format: str | None
    info: dict[Any, Any]
    exif_orientation: int = 1
    compression_options: dict[str, Any] = field(default_factory=dict)  # as the source was saved


class Photo:
    """A `MediaSource` for the photo at `path`. Raises `MediaError` if it cannot be read."""

    time_base = Fraction(1)
    duration_seconds = 0.0
    pixel_aspect = 1.0

    def __init__(self, path: Path) -> None:
        self.path = path
        self.file_monitor = FileMonitor(path)
        self._decoded = _decode_photo(path)
        self.orientation = EXIF_ORIENTATIONS.get(self._decoded.exif_orientation, Orientation())
        self.size = self.orientation.rotate_size(get_image_size(self._decoded.pixels))
        self._panorama_xmp = extract_panorama_xmp(self._decoded.info.get("xmp") or b"")
        frame = ArrayFrame(0, self._decoded.pixels)
        self.has_alpha = frame.get_alpha() is not None
        clear_transparent_pixels(frame)

    def iter_frames(self, seek_pts: int | None = None) -> Frames:
        """Yield a copy of the only frame, at pts 0. `seek_pts` is ignored."""
        self.file_monitor.check_unchanged()
        yield ArrayFrame(0, self._decoded.pixels.copy(), self.orientation)

    def check_writable(self, image_format: str) -> None:
        """Raise `MediaError` if `image_format` cannot hold the photo's size or transparency."""
        width, height = self.size
        max_side_px = MAX_SIDE_PX_BY_FORMAT.get(image_format, MAX_PHOTO_SIDE_PX)
        if max(width, height) > max_side_px:
            raise MediaError(
                f"is {width}x{height}, and {image_format} holds at most {max_side_px} pixels a "
                "side: write a PNG"
            )
        if image_format == "JPEG" and self.has_alpha:
            raise MediaError("has transparency, which JPEG cannot hold: write a PNG")

    def write(
        self, path: Path, image_format: str, renderer: Renderer, quality: Quality
    ) -> list[str]:
        """Write the photo through `renderer` to `path`, and return what was dropped, in words.

        `image_format` is a value of `formats.PHOTO_FORMATS`. The color profile, the orientation and
        a panorama's projection are kept.
        """
        self.check_writable(image_format)
        (frame,) = renderer(self.iter_frames())
        assert isinstance(frame, ArrayFrame)
        try:
            encoded = self._encode_pixels(frame.pixels, image_format, quality)
        except (OSError, ValueError, RuntimeError) as error:  # from Pillow and libheif
            raise MediaError(
                f"cannot be encoded as {image_format} at {self.size[0]}x{self.size[1]}: "
                f"{describe_cause(error)}"
            ) from error
        path.write_bytes(encoded)
        try:
            output_size = Photo(path).size
        except MediaError as error:
            raise MediaError(f"its output {error}") from error
        if output_size != self.size:
            raise MediaError(f"its output has the size {output_size} instead of {self.size}")
        return _list_dropped_content(self._decoded.info)

    def _encode_pixels(self, pixels: Array, image_format: str, quality: Quality) -> bytes:
        if image_format == "HEIF":
            upright = self.orientation.copy_upright(pixels)
            return _encode_heif(upright, self._decoded.info, self._panorama_xmp, quality)
        if image_format == "PNG" and pixels.dtype == np.uint16:
            return self._encode_16_bit_png(pixels)
        image = Image.fromarray(pixels if pixels.dtype == np.uint8 else np.uint8(pixels >> 8))
        return encode_image(image, image_format, **self._build_save_options(image_format, quality))

    def _build_save_options(self, image_format: str, quality: Quality) -> dict[str, Any]:
        source = self._decoded
        options: dict[str, Any] = {"icc_profile": source.info.get("icc_profile")}
        if source.exif_orientation in EXIF_ORIENTATIONS:
            exif = Image.Exif()
            exif[ExifTags.Base.Orientation] = source.exif_orientation
            options["exif"] = exif.tobytes()
        if image_format == "PNG":
            options["pnginfo"] = PngImagePlugin.PngInfo()
            for chunk_type, body in self._list_output_png_chunks(PNG_COLOR_CHUNKS):
                options["pnginfo"].add(chunk_type, body)
            return options
        if self._panorama_xmp:
            options["xmp"] = self._panorama_xmp
        # A JPEG that is saved again with its own quantization tables hardly changes.
        if image_format == source.image_format and quality == "high":
            options |= source.compression_options
        if "qtables" not in options:
            options["quality"] = LOSSY_QUALITY[quality]
        return options

    def _list_output_png_chunks(self, copied_types: tuple[bytes, ...]) -> list[tuple[bytes, bytes]]:
        """Return (type, body) of the source's chunks of `copied_types`, and of the panorama XMP."""
        chunks = _read_png_header_chunks(self.path) if self._decoded.image_format == "PNG" else []
        chunks = [(chunk_type, body) for chunk_type, body in chunks if chunk_type in copied_types]
        if self._panorama_xmp:
            chunks.append((b"iTXt", PNG_XMP_PREFIX + self._panorama_xmp))
        return chunks

    def _encode_16_bit_png(self, pixels: Array) -> bytes:
        bgr = _swap_red_blue(self.orientation.copy_upright(pixels))
        encoded = cv2.imencode(".png", bgr)[1].tobytes()
        chunks = io.BytesIO()
        for chunk_type, body in self._list_output_png_chunks((*PNG_COLOR_CHUNKS, b"iCCP")):
            PngImagePlugin.putchunk(chunks, chunk_type, body)
        return encoded[:PNG_IHDR_END_OFFSET] + chunks.getvalue() + encoded[PNG_IHDR_END_OFFSET:]


def _decode_photo(path: Path) -> _DecodedPhoto:
    try:
        return _decode_heif(path) if pillow_heif.is_supported(path) else _decode_with_pillow(path)
    except Image.UnidentifiedImageError as error:
        raise MediaError("is not a JPEG, PNG, WebP or HEIC picture") from error
    except Image.DecompressionBombError as error:
        raise MediaError(TOO_LARGE_MESSAGE) from error
    # Pillow and libheif raise each of these for a corrupt file.
    except (OSError, ValueError, EOFError, SyntaxError, RuntimeError) as error:
        raise MediaError(f"is damaged or cut short: {describe_cause(error)}") from error


def _decode_with_pillow(path: Path) -> _DecodedPhoto:
    with warnings.catch_warnings(action="ignore"):  # they concern tags, which are dropped
        image = Image.open(path, formats=["JPEG", "PNG", "WEBP"])
        image_format = "JPEG" if image.format == "MPO" else image.format
        _check_max_size(image.size)
        if image_format != "JPEG" and getattr(image, "is_animated", False):
            raise MediaError("is an animation, which is not supported: convert it to a video")
        if image.mode == "CMYK":
            raise MediaError("is a CMYK picture, which is not supported: save it as RGB")
        exif_orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
    with image:
        image.load()
        options: dict[str, Any] = {}
        if isinstance(image, JpegImagePlugin.JpegImageFile):
            subsampling = JpegImagePlugin.get_sampling(image)
            options = {"qtables": image.quantization, "subsampling": subsampling}
        elif image_format == "WEBP":
            options = {"lossless": b"VP8L" in path.read_bytes()[:WEBP_LOSSLESS_SEARCH_BYTES]}
        if image_format == "PNG" and path.read_bytes()[PNG_BIT_DEPTH_OFFSET] == 16:
            # Pillow would truncate it to 8 bits.
            pixels = _swap_red_blue(cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_UNCHANGED))
        else:
            mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
            pixels = np.array(image.convert(f"{mode}A" if image.has_transparency_data else mode))
        return _DecodedPhoto(pixels, image_format, image.info, exif_orientation, options)


def _decode_heif(path: Path) -> _DecodedPhoto:
    file = pillow_heif.open_heif(path, convert_hdr_to_8bit=False)
    _check_max_size(file.size)
    info = {**file.info, "mp": len(file) > 1, "premultiplied": file.premultiplied_alpha}
    return _DecodedPhoto(np.array(file), "HEIF", info)  # libheif applies the orientation


def _encode_heif(
    pixels: Array, source_info: dict[str, Any], xmp: bytes | None, quality: Quality
) -> bytes:
    """Return upright `pixels` with the bit depth, chroma, tiling and color in `source_info`."""
    mode = ("L", "LA", "RGB", "RGBA")[np.atleast_3d(pixels).shape[2] - 1]
    if source_info.get("premultiplied"):
        mode = mode.replace("A", "a")
    options = {key: source_info[key] for key in COPIED_HEIF_KEYS if source_info.get(key)}
    if pixels.dtype == np.uint16:
        mode = f"{'I' if mode == 'L' else mode};16"
        options["bit_depth"] = 12 if source_info.get("bit_depth", 0) > 10 else 10
    if nclx := source_info.get("nclx_profile"):  # otherwise the encoder uses its default matrix
        options |= {name: nclx[name] for name in NCLX_FIELDS}
    if tiling := source_info.get("tiling"):  # phones decode a large image only if it is tiled
        options["tile_size"] = tiling["tile_width"]
    buffer = io.BytesIO()
    pillow_heif.from_bytes(mode, get_image_size(pixels), pixels.tobytes()).save(
        buffer, quality=HEIF_QUALITY[quality], enc_params={"preset": "veryfast"}, xmp=xmp, **options
    )
    return buffer.getvalue()


def _read_png_header_chunks(path: Path) -> list[tuple[bytes, bytes]]:
    """Return (type, body) of each chunk before the first IDAT."""
    chunks: list[tuple[bytes, bytes]] = []
    with path.open("rb") as file:
        file.seek(8)  # past the signature
        stream = PngImagePlugin.ChunkStream(file)
        while True:
            chunk_type, _, body_bytes = stream.read()
            if chunk_type == b"IDAT":
                return chunks
            chunks.append((chunk_type, file.read(body_bytes + 4)[:-4]))  # without the CRC


def _list_dropped_content(info: dict[Any, Any]) -> list[str]:
    dropped = []
    if any(info.get(key) for key in METADATA_KEYS):
        dropped.append("location, device and date tags, with any thumbnail")
    xmp = info.get("xmp") or b""
    if any(info.get(key) for key in AUXILIARY_IMAGE_KEYS) or b"MotionPhoto" in xmp:
        dropped.append("second pictures (preview, depth, gain map or motion)")
    return dropped


def _check_max_size(size: Size) -> None:
    if size[0] * size[1] > MAX_PHOTO_PIXELS:
        raise MediaError(TOO_LARGE_MESSAGE)
    if max(size) > MAX_PHOTO_SIDE_PX:
        raise MediaError(
            f"is {size[0]}x{size[1]}, past the limit of {MAX_PHOTO_SIDE_PX} pixels a side"
        )


def _swap_red_blue(pixels: Array) -> Array:
    return pixels if pixels.ndim == 2 else pixels.take([2, 1, 0, 3][: pixels.shape[2]], axis=2)
