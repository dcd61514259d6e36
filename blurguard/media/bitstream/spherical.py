"""360-degree projection metadata for MP4, Matroska and XMP. It identifies nobody, so it is kept."""

import re
import struct
from dataclasses import dataclass
from enum import IntEnum

from blurguard.media.bitstream.ebml import ElementId, build_element
from blurguard.media.bitstream.isobmff import build_box

# From FFmpeg's AVStereo3DType (side by side, top-bottom) to the stereo mode of the `st3d` box.
ST3D_MODES = {1: 2, 2: 1}
V1_STEREO_NAMES = {0: "mono", 1: "top-bottom", 2: "left-right"}  # by `st3d` mode
MATROSKA_STEREO_MODES = {1: b"\3", 2: b"\1"}  # by `st3d` mode
MATROSKA_POSE_IDS = (
    ElementId.PROJECTION_POSE_YAW,
    ElementId.PROJECTION_POSE_PITCH,
    ElementId.PROJECTION_POSE_ROLL,
)
V1_UUID = bytes.fromhex("ffcc8263f8554a938814587a02521fdd")
VERSION_AND_FLAGS = bytes(4)
RDF_NAMESPACE = 'xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#"'
# The allowlist omits the compass heading and the dates, which GPano also holds.
GPANO_FIELDS = re.compile(
    rb"GPano:(ProjectionType|UsePanoramaViewer|(?:FullPano|CroppedAreaImage)(?:Width|Height)Pixels"
    rb"|CroppedArea(?:Left|Top)Pixels|Pose(?:Pitch|Roll)Degrees)\s*(?:=\s*[\"']|>)\s*"
    rb"(equirectangular|cylindrical|(?i:true|false)|-?\d{1,6}(?:\.\d+)?)\s*[\"'<]"
)


class Projection(IntEnum):
    """The values of FFmpeg's AVSphericalProjection that can be written."""

    EQUIRECTANGULAR = 0
    CUBEMAP = 1
    EQUIRECTANGULAR_TILE = 2


@dataclass(frozen=True)
class SphericalMetadata:
    """A video's projection, as in Google's Spherical Video specifications."""

    projection: int
    pose: tuple[int, ...]  # yaw, pitch and roll in degrees, as 16.16 fixed point
    bounds: tuple[int, ...]  # top, bottom, left and right
    padding: int
    stereo_mode: int  # as in the `st3d` box

    @classmethod
    def from_side_data(cls, side_data: dict[str, bytes]) -> "SphericalMetadata | None":
        """Parse AVSphericalMapping and AVStereo3D in a stream's `side_data`.

        Returns None if the projection is absent or cannot be written.
        """
        if "spherical" not in side_data:
            return None
        projection, *pose, left, top, right, bottom, padding = struct.unpack_from(
            "4i5I", side_data["spherical"]
        )
        (stereo_type,) = struct.unpack_from("i", side_data.get("stereo_3d", bytes(4)))
        if projection not in list(Projection):
            return None
        bounds = top, bottom, left, right
        return cls(projection, tuple(pose), bounds, padding, ST3D_MODES.get(stereo_type, 0))

    @property
    def is_cubemap(self) -> bool:
        return self.projection == Projection.CUBEMAP

    def _pack_projection(self) -> bytes:
        """Return the body of the `cbmp` or `equi` box, which is also ProjectionPrivate."""
        values = (0, self.padding) if self.is_cubemap else self.bounds
        return VERSION_AND_FLAGS + struct.pack(f">{len(values)}I", *values)

    def build_sample_entry_boxes(self) -> list[bytes]:
        """Return the Spherical Video V2 boxes for an MP4 sample entry."""
        pose = build_box(b"prhd", VERSION_AND_FLAGS, struct.pack(">3i", *self.pose))
        mapping = build_box(b"cbmp" if self.is_cubemap else b"equi", self._pack_projection())
        header = build_box(b"svhd", VERSION_AND_FLAGS, b"\0")
        sv3d = build_box(b"sv3d", header, build_box(b"proj", pose, mapping))
        if not self.stereo_mode:
            return [sv3d]
        return [build_box(b"st3d", VERSION_AND_FLAGS, bytes([self.stereo_mode])), sv3d]

    def build_track_box(self) -> bytes:
        """Return the V1 `uuid` box, the only version that many players and editors read.

        It is empty unless the projection is equirectangular.
        """
        if self.projection != Projection.EQUIRECTANGULAR:
            return b""
        fields = {
            "Spherical": "true",
            "Stitched": "true",
            "StitchingSoftware": "unknown",
            "ProjectionType": "equirectangular",
            "StereoMode": V1_STEREO_NAMES[self.stereo_mode],
        }
        content = "".join(
            f"<GSpherical:{name}>{value}</GSpherical:{name}>" for name, value in fields.items()
        )
        namespace = 'xmlns:GSpherical="http://ns.google.com/videos/1.0/spherical/"'
        xml = f"<rdf:SphericalVideo {RDF_NAMESPACE} {namespace}>{content}</rdf:SphericalVideo>"
        return build_box(b"uuid", V1_UUID, b'<?xml version="1.0"?>', xml.encode())

    def build_matroska_elements(self) -> bytes:
        """Return the StereoMode and Projection children of a Matroska Video element."""
        body = build_element(ElementId.PROJECTION_TYPE, b"\2" if self.is_cubemap else b"\1")
        body += build_element(ElementId.PROJECTION_PRIVATE, self._pack_projection())
        for element_id, angle in zip(MATROSKA_POSE_IDS, self.pose, strict=True):
            body += build_element(element_id, struct.pack(">f", angle / (1 << 16)))
        projection = build_element(ElementId.PROJECTION, body)
        if not self.stereo_mode:
            return projection
        stereo_mode = MATROSKA_STEREO_MODES[self.stereo_mode]
        return build_element(ElementId.STEREO_MODE, stereo_mode) + projection


def extract_panorama_xmp(xmp: bytes | str) -> bytes | None:
    """Return a new XMP packet with only the projection fields of `xmp`, or None if it has none."""
    fields = dict(GPANO_FIELDS.findall(xmp if isinstance(xmp, bytes) else xmp.encode()))
    if not fields:
        return None
    content = " ".join(f'GPano:{name.decode()}="{text.decode()}"' for name, text in fields.items())
    namespace = 'xmlns:GPano="http://ns.google.com/photos/1.0/panorama/"'
    return (
        f'<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:RDF {RDF_NAMESPACE}>'
        f'<rdf:Description rdf:about="" {namespace} {content}/></rdf:RDF></x:xmpmeta>'
    ).encode()
