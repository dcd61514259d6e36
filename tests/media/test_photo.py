"""Photos keep their orientation, color and bit depth, and lose their private metadata."""

import struct

import cv2
import numpy as np
import pillow_heif
import pytest
from helpers import (
    assert_only_subject_visible,
    build_empty_plan,
    compute_psnr,
    read_frames,
    run_ffmpeg,
)
from PIL import Image, ImageCms, ImageOps, PngImagePlugin

import blurguard
from blurguard.errors import MediaError
from blurguard.media.photo import Photo

ICC_PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
PQ_NCLX = {"color_primaries": 9, "transfer_characteristics": 16, "matrix_coefficients": 9}
FAST_HEIF_OPTIONS = {"quality": 90, "enc_params": {"preset": "ultrafast"}}
pillow_heif.register_heif_opener()


@pytest.fixture(scope="module")
def first_frame(_short_clip):
    return read_frames(_short_clip)[0]


@pytest.fixture
def photo(first_frame):
    return Image.fromarray(first_frame[..., ::-1])


@pytest.fixture(scope="module")
def gradient(tmp_path_factory):
    path = tmp_path_factory.mktemp("gradient") / "a.png"
    run_ffmpeg("-f", "lavfi", "-i", "gradients=192x128:seed=1", "-frames:v", 1, path)
    return read_frames(path)[0]


def read_upright_rgb(path):
    with Image.open(path) as image:
        return np.array(ImageOps.exif_transpose(image).convert("RGB"))


def process_photo(path):
    (result,) = blurguard.process(path)
    assert result.error is None
    return result


@pytest.mark.parametrize("suffix", [".JPG", ".png", ".webp", ".heic"])
def test_orientation_and_icc_profile_are_kept_and_tags_are_dropped(photo, tmp_path, suffix):
    exif = Image.Exif()
    exif[0x0112], exif[0x010F] = 6, "SECRET camera"
    source = tmp_path / f"a{suffix}"
    stored = photo if suffix == ".heic" else photo.transpose(Image.Transpose.ROTATE_90)
    exif[0x0112] = 1 if suffix == ".heic" else 6
    stored.save(
        source,
        exif=exif.tobytes(),
        icc_profile=ICC_PROFILE,
        xmp=b"<x>SECRET</x>",
        comment="SECRET",
        **FAST_HEIF_OPTIONS,
    )
    result = process_photo(source)
    assert_only_subject_visible(np.array(photo), read_upright_rgb(result.output))
    assert compute_psnr(read_upright_rgb(source)[:150], read_upright_rgb(result.output)[:150]) > 38
    assert Image.open(result.output).info["icc_profile"] == ICC_PROFILE
    assert b"SECRET" in source.read_bytes()
    assert b"SECRET" not in result.output.read_bytes()
    assert "location" in result.dropped[0]


@pytest.mark.parametrize("orientation", range(2, 9))
def test_each_exif_orientation_matches_pillow(photo, tmp_path, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    photo.reduce(4).save(tmp_path / "a.png", exif=exif)
    assert np.array_equal(
        read_frames(tmp_path / "a.png")[0][..., ::-1], read_upright_rgb(tmp_path / "a.png")
    )


def test_redacted_head_keeps_its_alpha(photo, tmp_path):
    alpha = np.full((360, 640), 255, np.uint8)
    alpha[:30] = 7
    Image.fromarray(np.dstack([photo, alpha])).save(tmp_path / "a.png")
    plan = blurguard.analyze(tmp_path / "a.png")
    for style in ("blur", "pixelate", "inpaint"):
        output = blurguard.render(plan, tmp_path / style, blurguard.Settings(style=style)).output
        assert np.array_equal(np.array(Image.open(output))[..., 3], alpha), style
        assert_only_subject_visible(np.array(photo), read_upright_rgb(output))


@pytest.mark.parametrize("mode", ["L", "P"])
def test_grayscale_and_palette_photos_are_redacted(photo, tmp_path, mode):
    photo.convert(mode, palette=Image.Palette.ADAPTIVE).save(tmp_path / "a.png")
    assert_only_subject_visible(
        read_upright_rgb(tmp_path / "a.png"),
        read_upright_rgb(process_photo(tmp_path / "a.png").output),
    )


def test_16_bit_png_keeps_its_bit_depth(photo, tmp_path):
    pixels_16_bit = np.uint16(np.array(photo)[..., ::-1]) * 256 + 77
    cv2.imwrite(str(tmp_path / "a.png"), pixels_16_bit)
    after = cv2.imread(str(process_photo(tmp_path / "a.png").output), cv2.IMREAD_UNCHANGED)
    assert np.array_equal(after[:150], pixels_16_bit[:150])
    assert_only_subject_visible(pixels_16_bit, after)


def test_10_bit_heic_keeps_its_bit_depth(photo, tmp_path):
    pillow_heif.from_bytes("RGB;16", photo.size, (np.uint16(photo) * 257).tobytes()).save(
        tmp_path / "a.hif", **FAST_HEIF_OPTIONS
    )
    output = process_photo(tmp_path / "a.hif").output
    assert pillow_heif.open_heif(output).info["bit_depth"] == 10
    assert_only_subject_visible(np.array(photo), read_upright_rgb(output))


@pytest.mark.parametrize(
    "color_options",
    [{"icc_profile": ICC_PROFILE}, PQ_NCLX | {"full_range_flag": 0}],
    ids=["icc", "nclx"],
)
@pytest.mark.parametrize(
    ("bit_depth", "chroma", "tile_px"), [(8, 420, 64), (8, 444, 0), (10, 422, 64), (12, 444, 0)]
)
def test_heic_keeps_its_bit_depth_chroma_tiling_and_color(
    gradient, tmp_path, bit_depth, chroma, tile_px, color_options
):
    mode, data = ("RGB", gradient) if bit_depth == 8 else ("RGB;16", np.uint16(gradient) * 257)
    source = tmp_path / "a.heic"
    options = {"bit_depth": bit_depth, "chroma": chroma, "tile_size": tile_px, **color_options}
    pillow_heif.from_bytes(mode, (192, 128), data.tobytes()).save(
        source, **FAST_HEIF_OPTIONS, **options
    )
    output = blurguard.render(build_empty_plan(source)).output
    before, after = (pillow_heif.open_heif(path).info for path in (source, output))
    assert (before["bit_depth"], before["chroma"], "tiling" in before) == (
        bit_depth,
        chroma,
        tile_px > 0,
    )
    for key in ("bit_depth", "chroma", "tiling", "icc_profile", "nclx_profile"):
        assert after.get(key) == before.get(key)
    assert compute_psnr(read_frames(source)[0], read_frames(output)[0]) > 38


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".webp", ".heic"])
def test_projection_is_kept_without_other_xmp_fields(tmp_path, suffix):
    xmp = b"<GPano:ProjectionType>equirectangular</GPano:ProjectionType>"
    xmp += b'<a GPano:FullPanoWidthPixels="128" GPano:FirstPhotoDate="SECRET"/>'
    Image.new("RGB", (128, 64)).save(tmp_path / "a.jpg", xmp=xmp)
    output = blurguard.render(build_empty_plan(tmp_path / "a.jpg"), tmp_path / f"b{suffix}").output
    data = output.read_bytes()
    assert b'ProjectionType="equirectangular"' in data
    assert b'FullPanoWidthPixels="128"' in data
    assert b"SECRET" not in data


def test_auxiliary_images_and_motion_video_are_dropped(photo, short_clip, tmp_path):
    photo.save(tmp_path / "a.jpg", "MPO", save_all=True, append_images=[photo])
    with (tmp_path / "a.jpg").open("ab") as file:
        file.write(short_clip.read_bytes())
    result = blurguard.render(build_empty_plan(tmp_path / "a.jpg"))
    assert result.output.read_bytes().count(b"\xff\xd8\xff") == 1
    assert b"ftyp" not in result.output.read_bytes()
    assert "second pictures" in result.dropped[-1]


def test_unsupported_photos_fail_with_their_cause(photo, tmp_path):
    directory = tmp_path / "photos"
    directory.mkdir()
    small_photo = photo.reduce(8)
    small_photo.save(directory / "a.gif")
    small_photo.save(
        directory / "b.webp", save_all=True, append_images=[ImageOps.flip(small_photo)]
    )
    photo.convert("CMYK").save(directory / "c.jpg")
    photo.save(directory / "d.jpg")
    (directory / "d.jpg").write_bytes((directory / "d.jpg").read_bytes()[:9000])
    with (directory / "e.png").open("wb") as file:  # its header alone must cause the failure
        file.write(b"\x89PNG\r\n\x1a\n")
        PngImagePlugin.putchunk(file, b"IHDR", struct.pack(">IIB4x", 14000, 14000, 1))
        PngImagePlugin.putchunk(file, b"IDAT", b"")
    errors = [result.error for result in blurguard.process(directory)]
    for error, cause in zip(
        errors, (".gif file", "animation", "CMYK", "cut short", "past the limit"), strict=True
    ):
        assert cause in error
    assert not list(tmp_path.glob("photos.blurguard/*"))


@pytest.mark.parametrize("size", [(1, 1), (1, 500), (500, 1)])
def test_photo_with_a_one_pixel_side_is_processed(tmp_path, size):
    Image.new("RGB", size, "gray").save(tmp_path / "a.png")
    assert Photo(process_photo(tmp_path / "a.png").output).size == size


@pytest.mark.parametrize("size", [(1, 60000), (60000, 1)])
def test_one_pixel_strip_is_analyzed_and_written(tmp_path, size):
    Image.new("L", size, 128).save(tmp_path / "a.png")
    (result,) = blurguard.process(tmp_path / "a.png")
    assert result.error is None and Image.open(result.output).size == size


@pytest.mark.parametrize(
    ("size", "suffix", "expected"),
    [
        ((1, 65536), ".png", "is 1x65536, past the limit of 65535 pixels a side"),
        ((65501, 256), ".jpg", "JPEG holds at most 65500 pixels a side"),
        ((64, 16384), ".webp", "WEBP holds at most 16383 pixels a side"),
    ],
)
def test_error_names_a_size_that_cannot_be_written(tmp_path, size, suffix, expected):
    Image.new("L", size).save(tmp_path / "a.png")
    with pytest.raises(MediaError, match=expected):
        blurguard.render(build_empty_plan(tmp_path / "a.png"), tmp_path / f"b{suffix}")
    assert not (tmp_path / f"b{suffix}").exists()


def test_encoder_failure_is_not_reported_as_damage(tmp_path, monkeypatch):
    monkeypatch.setattr("blurguard.media.photo.MAX_SIDE_PX_BY_FORMAT", {})
    Image.new("L", (64, 16384)).save(tmp_path / "a.png")
    with pytest.raises(MediaError, match="cannot be encoded as WEBP at 64x16384"):
        blurguard.render(build_empty_plan(tmp_path / "a.png"), tmp_path / "b.webp")
