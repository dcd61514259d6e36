"""Procedural 3D scenes: where people stand and move, and how the camera is operated.

Coordinates are camera-relative meters: x to the right, y down, z along the optical axis.
`simulator` projects a scene to face tracks. A seed's scene depends on the order of random draws.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import IntEnum

import numpy as np
from numpy.random import Generator

from blurguard.utils.geometry import Array


class Axis(IntEnum):
    X = 0
    Y = 1
    Z = 2


@dataclass(frozen=True)
class SceneConfig:
    """Parameters shared by the scene types. Each type's own distributions are in its function."""

    face_size_meters: float = 0.18
    seated_drop_meters: float = 0.45
    sway_axis_scales: tuple[float, ...] = (1, 0.35, 0.7)  # people move mostly sideways
    route_axis_scales: tuple[float, ...] = (1, 0, 0.6)
    noise_wave_count: int = 3  # sinusoids summed in smooth noise
    noise_wave_amplitude_fraction: float = 0.8
    sway_meters_per_activity: float = 0.05
    lineup_sway_exponent: float = 0.9

    # Bystanders.
    onlooker_attention_probability: float = 0.7  # of facing the same way as the other onlookers
    crossing_frontal_fraction: float = 0.62  # of a pedestrian who crosses the view
    heading_frontal_gain: float = 0.6  # added when approaching, subtracted when receding
    frontal_fraction_range: tuple[float, float] = (0.03, 0.97)
    onlooker_gap_meters: float = 0.15  # added to the minimum depth
    # Pedestrians' depth range, as linear functions of the onlookers' minimum depth.
    min_pedestrian_depth_ratio: float = 1.1
    min_pedestrian_gap_meters: float = 0.3
    max_pedestrian_depth_ratio: float = 3
    max_pedestrian_gap_meters: float = 5
    crowd_count_ratio: int = 3  # maximum over minimum count within one crowd size class
    min_crossing_depth_meters: float = 1.5  # of the subjects, for someone to cross in front
    crossing_depth_fraction: float = 0.5
    crossing_probability: float = 0.12
    edge_bystander_probability: float = 0.12
    group_bystander_probability: float = 0.55
    ring_probability: float = 0.35
    ring_depth_ratio: float = 1.45  # back row over front row
    min_standing_crowd_count: int = 8

    # Camera operation.
    min_aim_depth_meters: float = 0.3
    pan_lag_ratio: float = 1.6  # the pan averages this much further back in time than ahead
    pan_sample_count: int = 7
    lineup_pan_probability: float = 0.4
    performer_pan_probability: float = 0.6

    # Subjects. Fractions are of the frame width.
    selfie_pair_probability: float = 0.3
    selfie_pair_offset_fraction: float = -0.2
    selfie_pair_gap_fraction: float = 0.42
    max_lineup_faces_fraction: float = 0.55  # all face widths together
    min_lineup_gap_fraction: float = 0.12
    max_lineup_width_fraction: float = 0.72
    lineup_gap_discount: float = 0.7  # n people span n minus this many gaps
    lineup_near_exponent: float = 0.3  # few stand in front of the central person, and only slightly
    lineup_height_scale: float = 0.6  # of the default height variation
    performer_travel_probability: float = 0.3


DEFAULT_SCENE_CONFIG = SceneConfig()


@dataclass
class Actor:
    """A simulated person."""

    positions: Array  # (frames, 3) of the face, in meters
    is_subject: bool
    frontal_fraction: float  # of the time, in which the face points at the camera
    activity: float  # limb speed, in face sizes per second
    is_talking: bool = False


@dataclass
class Scene:
    """Builder for one scene. Image lengths are in units of sqrt(frame width * frame height)."""

    rng: Generator
    seconds: Array  # (frames,)
    frame_width: float
    config: SceneConfig = DEFAULT_SCENE_CONFIG
    focal_length: float = 1.2
    actors: list[Actor] = field(default_factory=list)
    pan: Array | float = 0.0  # tangent of the camera's yaw, per frame
    camera_positions: Array | float = 0.0  # (frames, 3)
    shake: float = 0.0  # amplitude in the image
    eye_line: float = 0.0  # offset of the optical axis from the center, in frame heights
    tilt: float = 0.0  # tangent of the camera's angle below the horizon

    def sample_log_uniform(self, low: float, high: float) -> float:
        """Return a value between `low` and `high` whose logarithm is uniformly distributed."""
        return float(np.exp(self.rng.uniform(np.log(low), np.log(high))))

    def sample_smooth_noise(
        self, amplitude: float, period_seconds: float, axis_count: int = 1
    ) -> Array:
        """Return (frames, `axis_count`) sums of sinusoids with periods near `period_seconds`."""
        shape = self.config.noise_wave_count, axis_count
        frequencies = self.rng.uniform(0.4, 1.8, shape) * 2 * np.pi / period_seconds
        phases = self.rng.uniform(0, 2 * np.pi, shape)
        waves = np.sin(self.seconds[:, None, None] * frequencies + phases)
        return amplitude * self.config.noise_wave_amplitude_fraction * waves.sum(axis=1)

    def sample_face_y(self, seated_probability: float = 0.08) -> float:
        """Return a face's distance below the camera, in meters."""
        standing_y = self.rng.normal(0, 0.08)
        is_seated = self.rng.random() < seated_probability
        return standing_y + (self.config.seated_drop_meters if is_seated else 0)

    def sample_positions(
        self, x: float, y: float, z: float, sway_meters: float, period_seconds: float = 4
    ) -> Array:
        """Return the (frames, 3) positions of a face that sways around (`x`, `y`, `z`)."""
        sway = self.sample_smooth_noise(sway_meters, period_seconds, axis_count=3)
        return (x, y, z) + sway * self.config.sway_axis_scales

    def choose_focal_length(self, face_size: float, min_depth: float = 0.5) -> float:
        """Set the focal length, and return the depth at which a face has image size `face_size`."""
        face_meters = self.config.face_size_meters
        self.focal_length = max(
            self.sample_log_uniform(0.75, 3.2), min_depth * face_size / face_meters
        )
        return self.focal_length * face_meters / face_size

    def compute_x(self, width_fraction: float, depth: float) -> float:
        """Return the x at `depth` that projects to `width_fraction` from the frame's center."""
        return width_fraction * self.frame_width * depth / self.focal_length

    def add_onlookers(
        self, count: int, min_depth: float, max_depth: float, frontal_fraction: float = 0.85
    ) -> None:
        """Add `count` stationary bystanders between `min_depth` and `max_depth`."""
        rng, log_uniform = self.rng, self.sample_log_uniform
        crowd_activity = log_uniform(0.25, 2.2)
        seated_probability = rng.choice([0.05, 0.05, 0.4])
        for _ in range(count):
            depth = log_uniform(min_depth, max_depth)
            x = self.compute_x(rng.uniform(-0.62, 0.62), depth)
            y = self.sample_face_y(seated_probability)
            positions = self.sample_positions(x, y, depth, log_uniform(0.01, 0.07) * crowd_activity)
            is_attentive = rng.random() < self.config.onlooker_attention_probability
            frontal = frontal_fraction if is_attentive else rng.uniform(0.1, 0.7)
            activity = crowd_activity * log_uniform(0.4, 1.8)
            self.actors.append(Actor(positions, False, frontal, activity))

    def add_pedestrians(self, count: int, min_depth: float, max_depth: float) -> None:
        """Add `count` people who walk through the view between `min_depth` and `max_depth`."""
        rng, config = self.rng, self.config
        street_heading = rng.choice([0, np.pi / 2, rng.uniform(0, np.pi)])
        for _ in range(count):
            depth = self.sample_log_uniform(min_depth, max_depth)
            in_view_index = rng.choice(len(self.seconds))
            heading = street_heading + rng.normal(0, 0.25) + np.pi * rng.integers(2)
            velocity = rng.uniform(0.5, 1.5) * np.array([np.cos(heading), 0, np.sin(heading)])
            pan_offset = np.broadcast_to(self.pan, self.seconds.shape)[in_view_index] * depth
            x = self.compute_x(rng.uniform(-0.55, 0.55), depth) + pan_offset
            y = self.sample_face_y(seated_probability=0.03)
            origin = self.sample_positions(x, y, depth, sway_meters=0.025, period_seconds=1)
            origin += np.broadcast_to(self.camera_positions, origin.shape)[in_view_index]
            positions = origin + (self.seconds - self.seconds[in_view_index])[:, None] * velocity
            frontal = config.crossing_frontal_fraction
            frontal -= config.heading_frontal_gain * np.sin(heading)
            frontal = float(np.clip(frontal, *config.frontal_fraction_range))
            self.actors.append(Actor(positions, False, frontal, self.sample_log_uniform(0.9, 3.5)))

    def add_bystanders(self, subject_depth: float, min_depth_ratio: float) -> None:
        """Add nobody, a few people or a crowd, from `min_depth_ratio` times `subject_depth`."""
        rng, config = self.rng, self.config
        max_count = rng.choice([0, 3, 8, 30], p=[0.25, 0.3, 0.25, 0.2])
        count = rng.integers(max_count // config.crowd_count_ratio, max_count + 1)
        pedestrian_count = rng.binomial(count, rng.choice([0.05, 0.5, 0.95]))
        min_depth = subject_depth * min_depth_ratio + config.onlooker_gap_meters
        max_depth = min_depth * self.sample_log_uniform(1.2, 3)
        self.add_onlookers(count - pedestrian_count, min_depth, max_depth)
        self.add_pedestrians(
            pedestrian_count,
            min_depth * config.min_pedestrian_depth_ratio + config.min_pedestrian_gap_meters,
            min_depth * config.max_pedestrian_depth_ratio + config.max_pedestrian_gap_meters,
        )
        can_cross_in_front = subject_depth > config.min_crossing_depth_meters
        if can_cross_in_front and rng.random() < config.crossing_probability:
            self.add_pedestrians(1, subject_depth * config.crossing_depth_fraction, subject_depth)
        if rng.random() < config.edge_bystander_probability:  # at about the subjects' depth
            z = subject_depth * self.sample_log_uniform(0.8, 1.3)
            side = rng.choice([-1, 1])
            x = self.compute_x(side * rng.uniform(0.4, 0.52), z)
            positions = self.sample_positions(x, self.sample_face_y(), z, sway_meters=0.04)
            self.actors.append(Actor(positions, False, rng.uniform(0.3, 0.9), activity=0.5))

    def pan_to_subjects(self, lag_seconds: float) -> None:
        """Pan the camera to center the subjects, smoothed and delayed by about `lag_seconds`."""
        config = self.config
        positions = np.array(
            [actor.positions - self.camera_positions for actor in self.actors if actor.is_subject]
        )
        depths = np.maximum(positions[..., Axis.Z], config.min_aim_depth_meters)
        bearing = (positions[..., Axis.X] / depths).mean(axis=0)
        delays = np.linspace(
            -lag_seconds, config.pan_lag_ratio * lag_seconds, config.pan_sample_count
        )
        delayed = [np.interp(self.seconds - delay, self.seconds, bearing) for delay in delays]
        framing_error = self.rng.normal(0, 0.07) * self.frame_width / self.focal_length
        self.pan = np.mean(delayed, axis=0) + framing_error

    def move_camera(self, speed: float, heading: float) -> None:
        """Move the camera at `speed` meters per second, `heading` radians from the x axis."""
        direction = np.array([np.cos(heading), 0, np.sin(heading)])
        self.camera_positions = speed * self.seconds[:, None] * direction


def generate_scene(
    rng: Generator, seconds: Array, frame_width: float, config: SceneConfig = DEFAULT_SCENE_CONFIG
) -> Scene:
    """Return a scene of a random type, sampled at the times `seconds`.

    `frame_width` is the square root of the aspect ratio.
    """
    scene = Scene(rng, seconds, frame_width, config)
    builders = list(SCENE_TYPE_PROBABILITIES)
    builders[rng.choice(len(builders), p=list(SCENE_TYPE_PROBABILITIES.values()))](scene)
    return scene


def _build_walking_selfie(scene: Scene) -> None:
    rng, config, log_uniform = scene.rng, scene.config, scene.sample_log_uniform
    scene.focal_length = log_uniform(0.7, 1.3)
    depth = scene.focal_length * config.face_size_meters / log_uniform(0.16, 0.55)
    scene.move_camera(rng.choice([0, 0.8, 1.3]), -np.pi / 2 + rng.normal(0, 0.3))
    scene.shake = log_uniform(0.004, 0.04)
    scene.eye_line = rng.normal(-0.05, 0.08)
    is_pair = rng.random() < config.selfie_pair_probability
    for index in range(2 if is_pair else 1):
        z = depth * (log_uniform(1, 1.7) if index else 1)
        pair_offset = config.selfie_pair_offset_fraction + config.selfie_pair_gap_fraction * index
        x = scene.compute_x(rng.normal(0, 0.1) + (pair_offset if is_pair else 0), z)
        positions = scene.sample_positions(x, rng.normal(0, 0.02), z, sway_meters=0.015)
        activity = log_uniform(0.1, 1.2)
        scene.actors.append(
            Actor(positions + scene.camera_positions, True, 0.97, activity, is_talking=not index)
        )
    scene.add_bystanders(depth, min_depth_ratio=log_uniform(1.6, 5))


def _add_lineup(
    scene: Scene, count: int, face_size: float, depth_ratio: float, activity: float
) -> float:
    """Add `count` subjects side by side, and return the central one's depth.

    The others stand at up to `depth_ratio` times that depth.
    """
    rng, config, log_uniform = scene.rng, scene.config, scene.sample_log_uniform
    max_face_size = config.max_lineup_faces_fraction * scene.frame_width / count
    depth = scene.choose_focal_length(min(face_size, max_face_size), min_depth=0.9)
    max_gap = config.max_lineup_width_fraction / max(count - config.lineup_gap_discount, 1)
    gap = np.clip(
        log_uniform(0.5, 1.3) / scene.compute_x(1, depth), config.min_lineup_gap_fraction, max_gap
    )
    center = rng.normal(0, 0.13 if count == 1 else 0.05)
    speaker_index = rng.integers(count)
    min_depth_ratio = 1 / depth_ratio**config.lineup_near_exponent
    sway_meters = config.sway_meters_per_activity * activity**config.lineup_sway_exponent
    for index in range(count):
        z = depth * (1 if index == count // 2 else log_uniform(min_depth_ratio, depth_ratio))
        width_fraction = center + gap * (index - (count - 1) / 2) + rng.normal(0, 0.02)
        y = config.lineup_height_scale * scene.sample_face_y(seated_probability=0.05)
        positions = scene.sample_positions(scene.compute_x(width_fraction, z), y, z, sway_meters)
        frontal = rng.choice([0.99, 0.9, 0.6], p=[0.65, 0.25, 0.1])
        actor_activity = activity * log_uniform(0.6, 1.6)
        scene.actors.append(Actor(positions, True, frontal, actor_activity, index == speaker_index))
    scene.shake = rng.choice([0, log_uniform(0.002, 0.03)])
    scene.eye_line = rng.normal(-0.19, 0.09)
    if rng.random() < config.lineup_pan_probability:
        scene.pan_to_subjects(lag_seconds=0.8)
    return depth


def _build_interview(scene: Scene) -> None:
    log_uniform = scene.sample_log_uniform
    count = scene.rng.choice([1, 2, 3], p=[0.55, 0.37, 0.08])
    face_size = log_uniform(0.06, 0.45)
    depth = _add_lineup(scene, count, face_size, depth_ratio=1.25, activity=log_uniform(0.12, 1.3))
    scene.add_bystanders(depth, min_depth_ratio=log_uniform(1.12, 2.6))


def _build_group(scene: Scene) -> None:
    log_uniform = scene.sample_log_uniform
    count = scene.rng.integers(3, 7)
    depth_ratio = log_uniform(1.1, 2.3)
    face_size = log_uniform(0.05, 0.17)
    depth = _add_lineup(scene, count, face_size, depth_ratio, activity=log_uniform(0.2, 4))
    if scene.rng.random() < scene.config.group_bystander_probability:
        scene.add_bystanders(depth * depth_ratio, min_depth_ratio=log_uniform(1.3, 2.5))


def _build_performance(scene: Scene) -> None:
    rng, config, log_uniform = scene.rng, scene.config, scene.sample_log_uniform
    depth = scene.choose_focal_length(log_uniform(0.028, 0.1), min_depth=2.2)
    activity = log_uniform(0.8, 6)
    route = scene.sample_smooth_noise(log_uniform(0.05, 0.7), period_seconds=7, axis_count=3)
    route *= config.route_axis_scales
    is_traveling = rng.random() < config.performer_travel_probability
    if is_traveling:
        velocity = rng.normal(0, (1.2, 1e-9, 0.25))
        route += (scene.seconds - scene.seconds.mean())[:, None] * velocity
    count = rng.choice([1, 2], p=[0.55, 0.45])
    frontal = rng.choice([0.95, 0.7, 0.45])
    sway_meters = config.sway_meters_per_activity * activity
    for index in range(count):
        x = (index - (count - 1) / 2) * log_uniform(0.4, 1.2)
        y = scene.sample_face_y(seated_probability=0.1)
        positions = scene.sample_positions(x, y, depth, sway_meters, period_seconds=2.5) + route
        scene.actors.append(Actor(positions, True, frontal, activity * log_uniform(0.7, 1.4)))
    scene.shake = rng.choice([0, log_uniform(0.003, 0.03)])
    scene.eye_line = rng.normal(-0.19, 0.1)
    if is_traveling or rng.random() < config.performer_pan_probability:
        scene.pan_to_subjects(log_uniform(0.2, 0.9))
    if rng.random() < config.ring_probability:  # spectators just behind the performer
        min_depth = depth * log_uniform(1, 1.6)
        scene.add_onlookers(int(log_uniform(4, 50)), min_depth, min_depth * config.ring_depth_ratio)
    else:
        scene.add_bystanders(depth, min_depth_ratio=log_uniform(1.15, 2.2))


def _build_crowd_without_subject(scene: Scene) -> None:
    rng, log_uniform = scene.rng, scene.sample_log_uniform
    depth = scene.choose_focal_length(log_uniform(0.025, 0.11), min_depth=1.8)
    camera_mode = rng.choice(["static", "pan", "walk"])
    if camera_mode == "pan":
        pan_rate = rng.normal(0, 0.07) / scene.focal_length
        scene.pan = pan_rate * (scene.seconds - scene.seconds.mean())
    elif camera_mode == "walk":
        scene.move_camera(rng.uniform(0.4, 1.3), np.pi / 2 + rng.normal(0, 0.3))
    scene.shake = 0 if camera_mode == "static" else log_uniform(0.003, 0.03)
    scene.eye_line = rng.normal(0, 0.15)
    scene.tilt = rng.choice([0, 0, rng.uniform(0, 0.6)])
    count = int(log_uniform(3, 70))
    pedestrian_count = count
    if count >= scene.config.min_standing_crowd_count:
        pedestrian_count = rng.binomial(count, rng.choice([0.03, 0.5, 0.97]))
    max_depth = depth * log_uniform(1.3, 3.5) + np.max(scene.camera_positions)
    scene.add_pedestrians(pedestrian_count, depth, max_depth)
    scene.add_onlookers(count - pedestrian_count, depth, max_depth)
    for actor in scene.actors:
        actor.positions[:, Axis.Y] += scene.tilt * depth


SCENE_TYPE_PROBABILITIES: dict[Callable[[Scene], None], float] = {
    _build_walking_selfie: 0.12,
    _build_interview: 0.28,
    _build_group: 0.12,
    _build_performance: 0.26,
    _build_crowd_without_subject: 0.22,
}
