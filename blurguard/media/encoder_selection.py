"""Chooses the codec, encoder and preset for a video, and checks that an encoder works."""

import platform
import struct
from dataclasses import dataclass, field, replace
from fractions import Fraction

import av
from av.codec.codec import UnknownCodecError
from av.video.codeccontext import VideoCodecContext

from blurguard.errors import SetupError, UsageError, describe_cause
from blurguard.media.encoder import EncoderConfig, EncoderLimits
from blurguard.media.formats import MP4_MUXERS, MUXER_CODECS
from blurguard.media.video import CHROMATICITY_SCALE, LIGHT_SCALE, Video, unpack_rationals
from blurguard.media.video_frame import ColorTransfer
from blurguard.settings import Codec, HardwareBackend, Quality

PRORES_PROFILES = {"Proxy": 0, "LT": 1, "Standard": 2, "HQ": 3, "4444": 4, "XQ": 5}
B_PYRAMID_DELAY_FRAMES = 2  # the reorder delay of x264 and x265
FF_QP2LAMBDA = 118  # FFmpeg's scale for `global_quality`


@dataclass(frozen=True)
class EncodeOptions:
    """The user's encoding settings."""

    codec: Codec
    quality: Quality
    hardware_encoder: HardwareBackend | None
    reencode: bool


@dataclass(frozen=True)
class RateControlConfig:
    """How `EncodeOptions` and the source's bit rate map to encoder parameters."""

    crf_by_quality: dict[str, int] = field(
        default_factory=lambda: {"small": 23, "high": 18, "master": 12}
    )
    camera_bits_per_pixel: float = 0.15  # cameras record more than this, and exports hold less
    extra_p_frames_crf_offset: float = 0.3  # where the source's frame types enlarge the file
    min_fast_preset_frames: int = 150  # below this, a restart costs more than the preset saves
    fast_preset_crf_offset: float = -1.5  # compensates for the coarser motion search
    # From this size, x265's fast preset has only large blocks: under two thirds of the time.
    min_large_block_side_px: int = 1080
    large_block_crf_offset: int = -1
    # VideoToolbox's quality scale rises as the CRF falls.
    videotoolbox_quality_at_crf_0: int = 110
    videotoolbox_quality_per_crf: int = 2
    videotoolbox_bits_per_pixel: float = 0.25  # at high quality; about what phones record
    crf_per_bit_rate_halving: int = 6
    encoder_limits: EncoderLimits = field(default_factory=EncoderLimits)


DEFAULT_RATE_CONTROL_CONFIG = RateControlConfig()


def choose_encoder(
    video: Video,
    muxer: str,
    options: EncodeOptions,
    config: RateControlConfig = DEFAULT_RATE_CONTROL_CONFIG,
) -> EncoderConfig:
    """Return the encoder for writing `video` with `muxer` under the user's `options`.

    Raises `UsageError` if `muxer` cannot hold the codec, and `SetupError` if the requested hardware
    encoder does not work.
    """
    # Phones and browsers play only 4:2:0. Finer chroma is for further editing.
    chroma = _get_chroma_subsampling(video) if options.quality == "master" else "420"
    codec = _choose_codec(video, muxer, chroma) if options.codec == "auto" else options.codec
    if codec not in MUXER_CODECS[muxer]:
        raise UsageError(f"a {muxer} file cannot hold {codec}: choose another suffix or codec")
    crf = config.crf_by_quality[options.quality]
    if options.hardware_encoder:
        encoder = _configure_hardware(options.hardware_encoder, codec, video, crf, config)
        _check_encoder(encoder, video)
        return encoder
    if codec == "h264":
        encoder = _configure_x264(video, crf, chroma, config)
    elif codec == "hevc":
        encoder = _configure_x265(video, crf, chroma)
    elif codec == "vp9":
        encoder = _configure_vp9(video, crf, chroma)
    else:
        encoder = _configure_prores(video)
    # An MP4 sample entry declares one size for the whole track.
    follows_size_changes = codec in ("h264", "vp9") and muxer not in MP4_MUXERS
    encoder = replace(
        encoder, follows_size_changes=follows_size_changes, limits=config.encoder_limits
    )
    return encoder.disable_b_frames() if muxer == "avi" else encoder  # AVI stores no pts


def choose_fast_preset(
    encoder: EncoderConfig,
    video: Video,
    frame_count: int,
    options: EncodeOptions,
    config: RateControlConfig = DEFAULT_RATE_CONTROL_CONFIG,
) -> EncoderConfig | None:
    """Return `encoder` with a faster preset and a lower CRF, or None if that does not suit `video`.

    It spends bits instead of time for the same quality. On 8 s of 1080p at a phone's bit rate, a
    whole run took 10.4 s instead of 12.5 s, and the file was a third larger.
    """
    if options.quality != "high" or frame_count < config.min_fast_preset_frames:
        return None
    crf = config.crf_by_quality["high"] + config.fast_preset_crf_offset
    if encoder.encoder_name == "libx264" and video.bits_per_pixel >= config.camera_bits_per_pixel:
        encoder = encoder.add_encoder_params("mbtree=1", "rc-lookahead=10")
        return encoder.add_options(preset="superfast", crf=str(crf))
    # A user who asks for HEVC wants a small file.
    if encoder.encoder_name == "libx265" and options.codec == "auto":
        if min(video.size) >= config.min_large_block_side_px:
            encoder = encoder.add_encoder_params("min-cu-size=32", "max-tu-size=16")
            crf += config.large_block_crf_offset
        return encoder.add_options(preset="ultrafast", crf=str(crf))
    return None


def _get_chroma_subsampling(video: Video) -> str:
    return next((chroma for chroma in ("420", "444") if chroma in video.pixel_format), "422")


def _choose_codec(video: Video, muxer: str, chroma: str) -> str:
    """H.264 is by far the fastest to encode, so it is used unless `video` needs more."""
    is_hdr = video.first_frame.color_trc in (ColorTransfer.PQ, ColorTransfer.HLG)
    keeps_h264_format = video.codec == "h264" and chroma == _get_chroma_subsampling(video)
    is_suitable = {
        "prores": video.codec in ("prores", "dnxhd", "cfhd") or video.has_alpha,
        "hevc": (video.bit_depth > 8 or is_hdr) and not keeps_h264_format,
        "h264": True,
        "vp9": True,
    }
    return next(name for name in is_suitable if is_suitable[name] and name in MUXER_CODECS[muxer])


def _choose_pixel_format(
    video: Video, chroma: str, max_bit_depth: int, is_h26x: bool = True
) -> str:
    if is_h26x and (video.first_frame.width % 2 or video.first_frame.height % 2):
        chroma = "444"  # the only subsampling in which H.264 and HEVC allow odd sizes
    bit_depth = min(video.bit_depth, max_bit_depth)
    if bit_depth <= 8:
        return f"yuv{'j' if 'yuvj' in video.pixel_format and is_h26x else ''}{chroma}p"
    return f"yuv{chroma}p{10 if bit_depth <= 10 else 12}le"


def _configure_x264(
    video: Video, crf: int, chroma: str, config: RateControlConfig
) -> EncoderConfig:
    # Copying the source's frame types saves x264 the search, and makes the source's best frames
    # its references. A source without B-frames would give a far larger file that way.
    has_b_frames = video.max_consecutive_b_frames > 0
    # These have more P-frames than x264 would choose, which raises both quality and size.
    has_extra_p_frames = has_b_frames and (
        video.codec == "hevc" or video.max_consecutive_b_frames == 1
    )
    adjusted_crf = crf + config.extra_p_frames_crf_offset if has_extra_p_frames else crf
    encoder = EncoderConfig(
        "h264",
        "libx264",
        _choose_pixel_format(video, chroma, max_bit_depth=10),
        {"preset": "veryfast", "crf": str(adjusted_crf)},
        B_PYRAMID_DELAY_FRAMES,
        copies_frame_types=has_b_frames,
    )
    is_low_bit_rate = video.bits_per_pixel < config.camera_bits_per_pixel
    if has_b_frames and is_low_bit_rate and crf > config.crf_by_quality["master"]:
        # Such a source has little fine motion left to find in its B-frames.
        encoder = encoder.add_encoder_params("partitions=p8x8,i8x8,i4x4", "me=dia")
    return encoder.add_encoder_params(*_build_hdr10_params(video, "mastering-display", "cll"))


def _configure_x265(video: Video, crf: int, chroma: str) -> EncoderConfig:
    pixel_format = _choose_pixel_format(video, chroma, max_bit_depth=12)
    options = {"preset": "superfast", "crf": str(crf)}
    encoder = EncoderConfig("hevc", "libx265", pixel_format, options, B_PYRAMID_DELAY_FRAMES)
    hdr10_params = _build_hdr10_params(video, "master-display", "max-cll")
    return encoder.add_encoder_params("log-level=none", "info=0", *hdr10_params)


def _configure_vp9(video: Video, crf: int, chroma: str) -> EncoderConfig:
    options = {"crf": str(crf), "deadline": "realtime", "cpu-used": "7", "row-mt": "1"}
    opaque_format = _choose_pixel_format(video, chroma, max_bit_depth=12, is_h26x=False)
    pixel_format = "yuva420p" if video.has_alpha else opaque_format
    return EncoderConfig("vp9", "libvpx-vp9", pixel_format, options)


def _configure_prores(video: Video) -> EncoderConfig:
    if video.codec == "prores" and video.profile in PRORES_PROFILES:
        profile = PRORES_PROFILES[video.profile]
    else:
        needs_444 = video.has_alpha or "444" in video.pixel_format
        profile = PRORES_PROFILES["4444" if needs_444 else "HQ"]
    chroma = "444" if profile >= PRORES_PROFILES["4444"] else "422"
    pixel_format = f"yuv{'a' if video.has_alpha else ''}{chroma}p10le"
    # prores_aw is faster, but exceeds the bit rates of the low profiles.
    encoder_name = "prores_ks" if profile < PRORES_PROFILES["Standard"] else "prores_aw"
    return EncoderConfig("prores", encoder_name, pixel_format, {"profile": str(profile)})


def _configure_hardware(
    backend: HardwareBackend, codec: str, video: Video, crf: int, config: RateControlConfig
) -> EncoderConfig:
    quantizer = str(crf)
    options = {
        # By default NVENC copies the camera's SEI messages and timecode.
        "nvenc": {"rc": "vbr", "cq": quantizer, "preset": "p5", "extra_sei": "0", "s12m_tc": "0"},
        "qsv": {"global_quality": quantizer},
        "amf": {"rc": "cqp", "qp_i": quantizer, "qp_p": quantizer},
        "videotoolbox": _build_videotoolbox_options(video, crf, config),
    }[backend]
    pixel_format = "p010le" if video.bit_depth > 8 else "nv12"
    options |= {"bf": "0"}
    return EncoderConfig(
        codec, f"{codec}_{backend}", pixel_format, options, limits=config.encoder_limits
    )


def _build_videotoolbox_options(
    video: Video, crf: int, config: RateControlConfig
) -> dict[str, str]:
    """Only Apple silicon has constant-quality encoding. Intel Macs need a bit rate."""
    if platform.machine() == "arm64":
        quality = config.videotoolbox_quality_at_crf_0 - config.videotoolbox_quality_per_crf * crf
        return {"flags": "+qscale", "global_quality": str(FF_QP2LAMBDA * quality)}
    doubling_count = (config.crf_by_quality["high"] - crf) / config.crf_per_bit_rate_halving
    bits_per_pixel = config.videotoolbox_bits_per_pixel * 2**doubling_count
    frame = video.first_frame
    return {"b": str(round(bits_per_pixel * frame.width * frame.height * video.frame_rate))}


def _build_hdr10_params(video: Video, display_key: str, light_key: str) -> list[str]:
    """Return the mastering display and content light level as x264 or x265 parameters."""
    params = []
    if display := video.frame_side_data.get("MASTERING_DISPLAY_METADATA"):
        # AVMasteringDisplayMetadata: x and y of R, G, B and white, then min and max luminance.
        values = unpack_rationals(display, 10)
        rx, ry, gx, gy, bx, by, wx, wy = (round(value * CHROMATICITY_SCALE) for value in values[:8])
        min_luminance, max_luminance = (round(value * LIGHT_SCALE) for value in values[8:])
        params.append(
            f"{display_key}=G({gx},{gy})B({bx},{by})R({rx},{ry})WP({wx},{wy})"
            f"L({max_luminance},{min_luminance})"
        )
    if light_level := video.frame_side_data.get("CONTENT_LIGHT_LEVEL"):
        max_cll, max_fall = struct.unpack_from("2I", light_level)
        params.append(f"{light_key}={max_cll},{max_fall}")
    return params


def _check_encoder(encoder: EncoderConfig, video: Video) -> None:
    """Encode one frame, because FFmpeg lists hardware encoders even without the hardware."""
    try:
        context = encoder.open(video, video.first_frame)
        context.encode(encoder.prepare_frame(video.first_frame, 0, video))
        context.encode(None)
    except (av.FFmpegError, UnknownCodecError) as error:
        cause = describe_cause(error)
        raise SetupError(f"{encoder.encoder_name} failed a trial encode ({cause})") from error


def is_encoder_available(encoder_name: str) -> bool:
    """Return whether PyAV's FFmpeg build lists `encoder_name`."""
    return encoder_name in av.codecs_available


def can_encode(encoder_name: str) -> bool:
    """Return whether the FFmpeg encoder `encoder_name` encodes a 640x360 NV12 frame."""
    frame = av.VideoFrame(640, 360, "nv12")
    try:
        context = av.CodecContext.create(encoder_name, "w")
        assert isinstance(context, VideoCodecContext)
        context.width, context.height = frame.width, frame.height
        context.pix_fmt, context.time_base = frame.format.name, Fraction(1, 30)
        return bool(context.encode(frame) + context.encode(None))
    except (av.FFmpegError, UnknownCodecError):
        return False
