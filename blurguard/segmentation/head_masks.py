"""Feathered analytic shapes that cover a head, a face or a drawn region."""

from dataclasses import dataclass
from math import cos, hypot, radians, sin

import cv2
import numpy as np

from blurguard.utils.geometry import Array, Box, as_float32


@dataclass(frozen=True)
class HeadMaskConfig:
    """Geometry of the shapes that are derived from a tracked box."""

    # A head is slightly squarer than an ellipse (2), and the shape must tolerate tracking error.
    exponent: float = 2.4
    radius_x_face_widths: float = 0.78
    radius_y_face_heights: float = 0.79
    center_rise_face_heights: float = 0.05
    min_face_aspect_ratio: float = 0.8  # a profile has a narrow box, but the head is no narrower
    upright_face_aspect_ratio: float = 0.78  # width / height of a typical box
    feather_fraction: float = 0.2  # of the smaller radius, entirely outside the opaque area
    region_feather_scale: float = 0.45  # times `feather_fraction`, for a drawn region
    min_head_feather_px: float = 3.0
    min_region_feather_px: float = 6.0
    min_face_feather_px: float = 2
    # The radii grow by the distance moved in this time: motion blur and tracking error both do.
    motion_margin_seconds: float = 0.025
    max_motion_margin_face_heights: float = 0.5
    hidden_face_scale: float = 1.1  # times a hidden face's box: covered even next to a subject


DEFAULT_HEAD_MASK_CONFIG = HeadMaskConfig()


class Superellipse:
    """A shape that is opaque within `radii` and fades to zero over a further `feather` pixels.

    `exponent` is 2 for an ellipse, larger for a squarer shape, and infinite for a rectangle.
    `roll_degrees` is clockwise. `bounds` is the axis-aligned box that includes the feather.
    """

    def __init__(
        self,
        center: tuple[float, float],
        radii: tuple[float, float],
        feather: float,
        exponent: float = 2,
        roll_degrees: float = 0,
    ) -> None:
        (self.x, self.y), (self.rx, self.ry) = center, radii
        self.feather, self.exponent, self.roll_degrees = feather, exponent, roll_degrees
        self.is_rectangle = exponent == np.inf
        outer_scale = 1 + feather / min(radii)
        rx, ry = (r + feather if self.is_rectangle else r * outer_scale for r in radii)
        if roll_degrees:
            cosine, sine = cos(radians(roll_degrees)), sin(radians(roll_degrees))
            # When rotated, the corners of a superellipse extend beyond the ellipse's bounds.
            corner_scale = 2 ** ((0.5 - 1 / exponent) * abs(2 * cosine * sine))
            rx, ry = (
                corner_scale * hypot(rx * cosine, ry * sine),
                corner_scale * hypot(rx * sine, ry * cosine),
            )
        self.bounds: Box = self.x - rx, self.y - ry, self.x + rx, self.y + ry

    def dilate(self, margin_px: float) -> "Superellipse":
        """Return a copy with `margin_px` added to both radii."""
        radii = self.rx + margin_px, self.ry + margin_px
        return Superellipse((self.x, self.y), radii, self.feather, self.exponent, self.roll_degrees)

    def compute_alpha(self, xs: Array, ys: Array) -> Array:
        """Return the (H, W) opacity, 0 to 1, on the grid of (W,) `xs` and (H,) `ys`, in pixels."""
        dx, dy = _rotate_offsets(xs - self.x, (ys - self.y)[:, None], radians(self.roll_degrees))
        return apply_smoothstep(
            _compute_edge_distance(dx, dy, self.rx, self.ry, self.feather, self.exponent)
        )


def build_mask_shape(
    box: Box,
    is_face: bool,
    velocity: tuple[float, float] = (0, 0),
    roll_degrees: float = 0,
    config: HeadMaskConfig = DEFAULT_HEAD_MASK_CONFIG,
) -> Superellipse:
    """Return the shape that covers the head around `box`, or a rectangle unless `is_face`.

    `velocity` is in pixels per second, and widens the shape. Rectangles ignore `roll_degrees`.
    """
    x1, y1, x2, y2 = box
    x, y, width, height = (x1 + x2) / 2, (y1 + y2) / 2, x2 - x1, y2 - y1
    max_margin = config.max_motion_margin_face_heights * height
    margin_x, margin_y = (
        min(abs(speed) * config.motion_margin_seconds, max_margin) for speed in velocity
    )
    if not is_face:
        feather = config.feather_fraction * config.region_feather_scale * min(width, height) / 2
        radii = width / 2 + margin_x, height / 2 + margin_y
        return Superellipse((x, y), radii, max(feather, config.min_region_feather_px), np.inf)
    if roll_degrees:
        width, height = _fit_upright_face(width, height, roll_degrees, config)
        margin_x = margin_y = hypot(margin_x, margin_y)
    rx = config.radius_x_face_widths * max(width, config.min_face_aspect_ratio * height)
    ry = config.radius_y_face_heights * height
    rise = config.center_rise_face_heights * height
    center = x + rise * sin(radians(roll_degrees)), y - rise * cos(radians(roll_degrees))
    feather = max(config.feather_fraction * min(rx, ry), config.min_head_feather_px)
    radii = rx + margin_x, ry + margin_y
    return Superellipse(center, radii, feather, config.exponent, roll_degrees)


def build_face_ellipse(
    box: Box, scale: float = 1, config: HeadMaskConfig = DEFAULT_HEAD_MASK_CONFIG
) -> Superellipse:
    """Return the ellipse inscribed in `box`, with its radii multiplied by `scale`."""
    x1, y1, x2, y2 = box
    radii = scale * (x2 - x1) / 2, scale * (y2 - y1) / 2
    feather = max(config.feather_fraction * min(radii), config.min_face_feather_px)
    return Superellipse(((x1 + x2) / 2, (y1 + y2) / 2), radii, feather)


def compute_face_size(box: Box) -> float:
    """Return the square root of the area of `box`, in pixels, without numpy's call overhead."""
    return max((box[2] - box[0]) * (box[3] - box[1]), 1e-9) ** 0.5


def compute_edge_distances(shapes: list[Superellipse], xs: Array, ys: Array) -> Array:
    """Return the (N, H, W) signed distances inward from each shape's outer edge, in feathers.

    The N `shapes` must share one exponent. Row i of (N, W) `xs` and (N, H) `ys` is shape i's grid.
    """
    parameters = [
        (shape.x, shape.y, shape.rx, shape.ry, shape.feather, radians(shape.roll_degrees))
        for shape in shapes
    ]
    x, y, rx, ry, feather, roll_radians = as_float32(parameters).T[..., None, None]
    dx, dy = _rotate_offsets(xs[:, None] - x, ys[..., None] - y, roll_radians)
    return _compute_edge_distance(dx, dy, rx, ry, feather, shapes[0].exponent)


def apply_smoothstep(edge_distance: Array) -> Array:
    """Return the opacity, 0 to 1, at each `edge_distance`, in feathers."""
    ramp = np.maximum(np.minimum(edge_distance, 1), 0)
    return ramp * ramp * (3 - 2 * ramp)


def _fit_upright_face(
    width: float, height: float, roll_degrees: float, config: HeadMaskConfig
) -> tuple[float, float]:
    """Return the size of a typical face whose rotated mask just contains the given box."""
    cosine, sine = abs(cos(radians(roll_degrees))), abs(sin(radians(roll_degrees)))
    aspect_ratio, exponent = config.upright_face_aspect_ratio, config.exponent
    chin_radius = config.radius_y_face_heights - config.center_rise_face_heights
    diagonals = (
        (width * cosine + sign * height * sine, height * cosine - sign * width * sine)
        for sign in (1, -1)
    )
    corners = (
        (abs(dx / 2 / aspect_ratio / config.radius_x_face_widths), abs(dy / 2 / chin_radius))
        for dx, dy in diagonals
    )
    face_height = max((x**exponent + y**exponent) ** (1 / exponent) for x, y in corners)
    return aspect_ratio * face_height, face_height


def _rotate_offsets(dx: Array, dy: Array, angle_radians: Array | float) -> tuple[Array, Array]:
    if not np.count_nonzero(angle_radians):
        return dx, dy  # a row and a column, which cost far less than two full grids
    cosine, sine = np.cos(angle_radians), np.sin(angle_radians)
    return dx * cosine + dy * sine, dy * cosine - dx * sine


def _compute_edge_distance(
    dx: Array,
    dy: Array,
    rx: Array | float,
    ry: Array | float,
    feather: Array | float,
    exponent: float,
) -> Array:
    if exponent == np.inf:
        dx, dy = np.abs(dx) - rx, np.abs(dy) - ry
        outside_distance = np.hypot(np.maximum(dx, 0), np.maximum(dy, 0))
        return 1 - (outside_distance + np.minimum(np.maximum(dx, dy), 0)) / feather
    radius_feathers = np.minimum(rx, ry) / feather
    dx, dy = np.abs(dx * (radius_feathers / rx)), np.abs(dy * (radius_feathers / ry))
    norm = _compute_power(_compute_power(dx, exponent) + _compute_power(dy, exponent), 1 / exponent)
    return radius_feathers + 1 - norm


def _compute_power(values: Array, exponent: float) -> Array:
    """Use `cv2.pow`, which is several times faster than `np.power`."""
    return cv2.pow(values.reshape(1, -1), exponent).reshape(values.shape) if values.size else values
