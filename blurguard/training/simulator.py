"""Projects simulated scenes to labelled face tracks, with realistic detector and tracker errors."""

from dataclasses import dataclass, replace

import numpy as np

from blurguard.detection.detections import FACE_BOX_SHAPE_FACE_SIZES
from blurguard.features.descriptor import (
    ATTRIBUTE_NAMES,
    BRIGHTNESS,
    COLOR_BIN_COUNT,
    MOUTH_MOTION,
    PITCH,
    SHARPNESS,
    YAW,
)
from blurguard.tracking.cooccurrence import LinkedTracks
from blurguard.tracking.scan import Scan
from blurguard.tracking.tracks import FaceTrack
from blurguard.training.dataset import Label, LabeledClip
from blurguard.training.scenes import (
    DEFAULT_SCENE_CONFIG,
    Actor,
    Axis,
    Scene,
    SceneConfig,
    generate_scene,
)
from blurguard.utils.geometry import (
    Array,
    Size,
    compute_box_sizes,
    compute_centers,
    compute_fraction_inside,
    make_boxes,
)

PTS_PER_SECOND = 1000
EMPTY_HISTOGRAMS = np.zeros((3, 2, COLOR_BIN_COUNT), np.float16)


@dataclass(frozen=True)
class SimulatorConfig:
    """The camera, detector and tracker models. "Frames" are sampled frames."""

    scene: SceneConfig = DEFAULT_SCENE_CONFIG
    aspect_ratios: tuple[float, ...] = (16 / 9, 16 / 9, 16 / 9, 16 / 9, 9 / 16, 9 / 16, 4 / 3, 2, 1)
    photo_probability: float = 0.12

    # Camera. A frame side is sqrt(width * height).
    near_plane_meters: float = 0.25
    off_screen_frame_sides: float = -10  # the position given to faces behind the near plane
    shake_to_tremor_ratio: float = 6  # low-frequency over high-frequency amplitude
    side_to_motion_error_ratio: float = 3000  # frame side over the camera motion estimate's error

    # Visibility. Face sizes are those of the occluding person, from the center of their face.
    min_inside_fraction: float = 0.55
    head_top_face_sizes: float = -0.6
    shoulder_line_face_sizes: float = 0.8
    head_half_width_face_sizes: float = 0.55
    body_half_width_face_sizes: float = 1.2
    head_turn_gain: float = 1.75  # makes the sigmoid of smooth noise about uniform

    # Detector. A track's mean score is the maximum less a size penalty and a random penalty.
    max_mean_score: float = 0.92
    min_mean_score: float = 0.42
    size_penalty: float = 3  # divided by a power of the face size in pixels
    size_penalty_exponent: float = 1.1
    frontal_penalty: float = 0.02
    profile_penalty: float = 0.22
    score_range: tuple[float, float] = (0.25, 0.95)
    score_noise: float = 0.02
    low_score_noise_gain: float = 0.3  # per unit of mean score below `stable_mean_score`
    stable_mean_score: float = 0.93
    face_logit_gain: float = 14
    even_odds_mean_score: float = 0.52
    min_face_probability: float = 0.15
    miss_probability: float = 0.02  # per frame
    max_false_positive_px: float = 130
    false_positive_detection_probability: float = 0.65  # per frame
    size_to_drift_ratio: float = 15  # a false positive's size over its displacement per frame

    # Tracker.
    track_break_probability: float = 0.002  # per frame, for a person at rest
    max_gap_frames: int = 8
    relink_probability: float = 0.6  # that a lost track is linked to the next
    max_relink_seconds: float = 3

    # Face attributes.
    descriptor_interval_frames: int = 3
    sharp_face_px: float = 55  # sharpness rises with face size relative to this
    max_sharp_size_ratio: float = 1.15
    sharpness_exponent: float = 0.55
    sharpness_noise: float = 0.02
    frontal_yaw: float = 0.055
    profile_log_yaw_gain: float = 0.9
    yaw_noise: float = 0.01
    talking_mouth_motion: float = 0.1
    silent_mouth_motion: float = -0.05
    mouth_motion_noise: float = 0.3
    pitch: float = 0.01
    brightness: float = 0.4
    shake_flow_noise_px_per_second: float = 250  # per unit of shake


DEFAULT_SIMULATOR_CONFIG = SimulatorConfig()


def simulate_clip(seed: int, config: SimulatorConfig = DEFAULT_SIMULATOR_CONFIG) -> LabeledClip:
    """Return the labelled tracks of a random video or photo, determined by `seed`."""
    rng = np.random.default_rng(seed)
    aspect_ratio = rng.choice(config.aspect_ratios)
    sample_rate = rng.choice([10, 10, 12, 12.5])
    duration_seconds = np.exp(rng.uniform(np.log(1), np.log(16)))
    seconds = np.arange(int(sample_rate * duration_seconds)) / sample_rate
    scene = generate_scene(rng, seconds, aspect_ratio**0.5, config.scene)
    side_px = rng.choice([480, 640, 960, 1440])
    size = round(side_px * aspect_ratio**0.5), round(side_px / aspect_ratio**0.5)
    boxes, depths, camera_motion = _project_scene(scene, size, config)
    is_inside = compute_fraction_inside(boxes, size) > config.min_inside_fraction
    is_visible = ~_find_occlusions(boxes, depths, config) & is_inside
    pts = np.round(seconds * PTS_PER_SECOND).astype(int)
    people: list[LinkedTracks] = []
    labels: list[int] = []
    simulator = _TrackSimulator(scene, pts, boxes, config)
    for actor, actor_boxes, actor_is_visible in zip(scene.actors, boxes, is_visible, strict=True):
        fragments = simulator.simulate_actor(actor, actor_boxes, actor_is_visible)
        people += fragments
        labels += [int(actor.is_subject)] * len(fragments)
    false_positives_per_second = rng.choice([0.1, 0.4])
    for _ in range(rng.poisson(false_positives_per_second * seconds[-1])):
        people.append([simulator.simulate_false_positive(size)])
        labels.append(Label.PASSERBY)
    scan = Scan(size, 1 / PTS_PER_SECOND, len(pts), pts, camera_motion, np.zeros(0, int), [])
    video = LabeledClip(f"simulated {seed}", scan, people, np.array(labels, int))
    if rng.random() < config.photo_probability:
        return _extract_photo(video, int(rng.choice(pts)))
    return video


def _extract_photo(video: LabeledClip, pts: int) -> LabeledClip:
    """Return the frame of `video` at `pts` as a photo, which has no motion measurements."""
    people, labels = [], []
    for tracks, label in zip(video.people, video.labels, strict=True):
        for track in tracks:
            indexes = np.flatnonzero((track.pts == pts) & (track.scores > 0))
            if len(indexes):
                descriptor_index = indexes[0] * len(track.attributes) // len(track.pts)
                attributes = track.attributes[[descriptor_index]].copy()
                attributes[:, MOUTH_MOTION] = np.nan
                photo_track = replace(
                    track,
                    pts=track.pts[indexes],
                    boxes=track.boxes[indexes],
                    scores=track.scores[indexes],
                    residual_flow=np.full(1, np.nan),
                    attributes=attributes,
                )
                people.append([photo_track])
                labels.append(label)
                break
    scan = replace(video.scan, frame_count=1, pts=np.array([pts]), camera_motion=np.eye(2, 3)[None])
    return LabeledClip(video.name, scan, people, np.array(labels, int))


def _project_scene(scene: Scene, size: Size, config: SimulatorConfig) -> tuple[Array, Array, Array]:
    """Return boxes (actors, frames, 4), depths (actors, frames), camera motion (frames, 2, 3)."""
    rng, side_px = scene.rng, (size[0] * size[1]) ** 0.5
    positions = np.array([actor.positions for actor in scene.actors]) - scene.camera_positions
    zoom = np.exp(scene.sample_smooth_noise(rng.choice([0, 0, 0, 0.15]), period_seconds=12))
    focal_px = scene.focal_length * side_px * zoom  # (frames, 1)
    aim = np.empty((len(scene.seconds), 2))
    aim[:, Axis.X], aim[:, Axis.Y] = scene.pan, scene.tilt
    sway = scene.sample_smooth_noise(scene.shake, period_seconds=5, axis_count=2)
    tremor_amplitude = scene.shake / config.shake_to_tremor_ratio
    tremor = scene.sample_smooth_noise(tremor_amplitude, period_seconds=0.7, axis_count=2)
    aim += (sway + tremor) / scene.focal_length
    depths = positions[..., Axis.Z]
    clipped_depths = np.maximum(depths, config.near_plane_meters)[..., None]
    principal_point = np.multiply(size, (0.5, 0.5 + scene.eye_line))
    centers = focal_px * (positions[..., : Axis.Z] / clipped_depths - aim) + principal_point
    centers[depths < config.near_plane_meters] = config.off_screen_frame_sides * side_px
    actor_log_scales = rng.normal(0, 0.09, (len(positions), 1, 1))
    scales = np.exp(actor_log_scales + rng.normal(0, 0.025, clipped_depths.shape))
    face_sizes = focal_px * config.scene.face_size_meters / clipped_depths * scales
    boxes = make_boxes(centers, face_sizes * FACE_BOX_SHAPE_FACE_SIZES)

    camera_positions = np.broadcast_to(scene.camera_positions, positions.shape[1:])
    background_depth = scene.sample_log_uniform(5, 20)
    parallax = np.diff(camera_positions, axis=0, prepend=camera_positions[:1]) / background_depth
    scale_change = (zoom / np.vstack([zoom[:1], zoom[:-1]])).ravel() * (1 + parallax[:, Axis.Z])
    shift = -focal_px * (np.diff(aim, axis=0, prepend=aim[:1]) + parallax[:, : Axis.Z])
    camera_motion = np.zeros((len(aim), 2, 3))
    camera_motion[:, 0, 0] = camera_motion[:, 1, 1] = scale_change
    camera_motion[:, :, 2] = (
        shift
        + (1 - scale_change[:, None]) * np.divide(size, 2)
        + rng.normal(0, side_px / config.side_to_motion_error_ratio, shift.shape)
    )
    return boxes, depths, camera_motion


def _find_occlusions(boxes: Array, depths: Array, config: SimulatorConfig) -> Array:
    """Return an (actors, frames) mask of the faces behind a nearer person's head or body."""
    centers, sizes = compute_centers(boxes), compute_box_sizes(boxes)
    x, y = centers[..., Axis.X], centers[..., Axis.Y]
    x_distances, y_offsets = np.abs(x[:, None] - x) / sizes, (y[:, None] - y) / sizes
    half_widths = np.where(
        y_offsets < config.shoulder_line_face_sizes,
        config.head_half_width_face_sizes,
        config.body_half_width_face_sizes,
    )
    overlaps = (y_offsets > config.head_top_face_sizes) & (x_distances < half_widths)
    return ((depths[:, None] > depths) & overlaps).any(axis=1)


class _TrackSimulator:
    """Detection and tracking at one scene's image quality, with noise measured on real tracks."""

    def __init__(self, scene: Scene, pts: Array, boxes: Array, config: SimulatorConfig) -> None:
        self._scene, self._rng, self._pts, self._config = scene, scene.rng, pts, config
        subject_boxes = [
            actor_boxes
            for actor_boxes, actor in zip(boxes, scene.actors, strict=True)
            if actor.is_subject
        ]
        self._in_focus_px = float(np.median(compute_box_sizes(np.array(subject_boxes or boxes))))
        self._defocus = self._rng.choice([0, 0.2, 0.6])
        self._sharpness = np.exp(self._rng.normal(-0.95, 0.35))
        self._min_detectable_px = self._rng.uniform(9, 18)
        self._flow_noise_px_per_second = (
            scene.sample_log_uniform(0.5, 4) + config.shake_flow_noise_px_per_second * scene.shake
        )

    def simulate_actor(self, actor: Actor, boxes: Array, is_visible: Array) -> list[LinkedTracks]:
        """Return the tracks of `actor`, grouped as an imperfect linker would group them.

        `boxes` (frames, 4) and `is_visible` (frames,) are the ground truth.
        """
        rng, pts, config = self._rng, self._pts, self._config
        turn_seconds = self._scene.sample_log_uniform(1.5, 8) / max(actor.activity, 1) ** 0.5
        head_turn = self._scene.sample_smooth_noise(1, period_seconds=2 * turn_seconds).ravel()
        is_frontal = 1 / (1 + np.exp(config.head_turn_gain * head_turn)) < actor.frontal_fraction
        sizes = compute_box_sizes(boxes)
        is_large_enough = sizes > self._min_detectable_px * np.exp(rng.normal(0, 0.15, len(pts)))
        is_hit = rng.random(len(pts)) > config.miss_probability
        detected = np.flatnonzero(is_visible & is_frontal & is_large_enough & is_hit)
        break_probability = config.track_break_probability * (1 + actor.activity)
        is_break = rng.random(max(len(detected) - 1, 0)) < break_probability
        is_break |= np.diff(detected) > config.max_gap_frames
        mean_penalty = config.frontal_penalty + config.profile_penalty * (
            1 - actor.frontal_fraction
        )
        max_relink_pts = config.max_relink_seconds * PTS_PER_SECOND
        fragments: list[LinkedTracks] = []
        for run in np.split(detected, np.flatnonzero(is_break) + 1):
            if len(run) < 2:
                continue
            span = np.arange(run[0], run[-1] + 1)
            size_penalty = (
                config.size_penalty / np.median(sizes[span]) ** config.size_penalty_exponent
            )
            mean_score = config.max_mean_score - size_penalty - rng.exponential(mean_penalty)
            mean_score = max(mean_score, config.min_mean_score)
            track = self._build_track(pts[span], boxes[span], np.isin(span, run), actor, mean_score)
            can_relink = fragments and pts[run[0]] - fragments[-1][-1].pts[-1] < max_relink_pts
            if can_relink and rng.random() < config.relink_probability:
                fragments[-1].append(track)
            else:
                fragments.append([track])
        return fragments

    def simulate_false_positive(self, frame_size: Size) -> FaceTrack:
        """Return a short, low-score track, as on a hand or a texture, within `frame_size`."""
        rng, config = self._rng, self._config
        start = rng.integers(len(self._pts))
        pts = self._pts[start : start + 1 + int(rng.exponential(9))]
        size_px = self._in_focus_px * np.exp(rng.normal(-0.3, 0.55))
        size_px = min(size_px, config.max_false_positive_px)
        origin = rng.uniform(0.03, 0.97, 2) * frame_size
        drift = rng.normal(0, size_px / config.size_to_drift_ratio, (len(pts), 2))
        centers = origin + np.cumsum(drift, 0)
        is_detected = rng.random(len(pts)) < config.false_positive_detection_probability
        is_detected[[0, -1]] = True
        activity = float(np.exp(rng.normal(0, 0.9)))
        actor = Actor(centers, False, frontal_fraction=0.6, activity=activity)
        boxes = make_boxes(centers, np.full_like(centers, size_px))
        return self._build_track(pts, boxes, is_detected, actor, mean_score=rng.uniform(0.4, 0.62))

    def _build_track(
        self, pts: Array, boxes: Array, is_detected: Array, actor: Actor, mean_score: float
    ) -> FaceTrack:
        rng, config = self._rng, self._config
        size_px = float(np.median(compute_box_sizes(boxes)))
        score_deficit = config.stable_mean_score - mean_score
        score_noise = config.score_noise + config.low_score_noise_gain * score_deficit
        scores = np.clip(mean_score + rng.normal(0, score_noise, len(pts)), *config.score_range)
        descriptor_count = len(pts) // config.descriptor_interval_frames + 1
        attributes = self._sample_attributes(actor, size_px, descriptor_count)
        residual_flow = (actor.activity + self._flow_noise_px_per_second / size_px) * np.exp(
            rng.normal(0, 0.35) + rng.normal(0, 0.3, len(pts))
        )
        face_logit = config.face_logit_gain * (mean_score - config.even_odds_mean_score)
        face_logit += rng.normal(0, 0.8)
        face_probability = max(float(1 / (1 + np.exp(-face_logit))), config.min_face_probability)
        return FaceTrack(
            pts=pts,
            boxes=boxes,
            scores=scores * is_detected,
            residual_flow=residual_flow,
            attributes=attributes,
            color_histograms=EMPTY_HISTOGRAMS,
            face_probability=face_probability,
        )

    def _sample_attributes(self, actor: Actor, size_px: float, descriptor_count: int) -> Array:
        """Return (`descriptor_count`, attributes) rows, in the order of ATTRIBUTE_NAMES."""
        rng, config = self._rng, self._config
        blur = self._defocus * abs(np.log(size_px / self._in_focus_px))
        size_ratio = min(size_px / config.sharp_face_px, config.max_sharp_size_ratio)
        detail = size_ratio**config.sharpness_exponent
        log_yaw = config.profile_log_yaw_gain * (1 - actor.frontal_fraction)
        mouth_motion = (
            config.talking_mouth_motion if actor.is_talking else config.silent_mouth_motion
        )
        means, noise_scales = np.zeros((2, len(ATTRIBUTE_NAMES)))
        means[SHARPNESS] = self._sharpness * detail * np.exp(rng.normal(-blur, 0.22))
        means[YAW] = config.frontal_yaw * np.exp(rng.normal(log_yaw, 0.55))
        means[PITCH] = config.pitch
        means[MOUTH_MOTION] = rng.normal(mouth_motion, 0.18)
        means[BRIGHTNESS] = config.brightness
        noise_scales[SHARPNESS] = config.sharpness_noise
        noise_scales[YAW] = config.yaw_noise
        noise_scales[MOUTH_MOTION] = config.mouth_motion_noise
        attributes = rng.normal(0, 1, (descriptor_count, len(means))) * noise_scales + means
        attributes[0, MOUTH_MOTION] = np.nan  # it is a difference from the previous descriptor
        attributes[:, [SHARPNESS, YAW]] = np.abs(attributes[:, [SHARPNESS, YAW]])
        return attributes
