"""Nishida's DNN-CRF in torch, and its end-to-end training on the CRF's negative log-likelihood.

A network predicts unary and pairwise energies, and the CRF covers the faces of one sample:

E(T) = sum_i unary[i, t_i] + sum_{i != j} pairwise[i, j, t_i, t_j], and p(T) = exp(-E(T)) / Z.

Z is summed over every labeling of a core of faces. Each face outside the core interacts with the
whole core but not with the other outer faces, so it can be marginalized independently. The result
is exact up to CORE_SIZE + 1 faces; for a crowd it is exact for the CRF without the outer pairs.
"""

import io
import logging
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, Self

import numpy as np
import torch
from torch import Tensor, nn

from blurguard.classification.crf import pad_and_stack
from blurguard.training.dataset import TrainingExample, extract_examples
from blurguard.training.simulator import simulate_clip
from blurguard.utils.geometry import Array

logger = logging.getLogger(__name__)


# "crf" is the full model. The others are the thesis's baselines, which have no pairwise term.
Head = Literal["softmax", "unary", "crf"]

CORE_SIZE = 7
BRANCH_WIDTH = 64
FUSION_WIDTH = 100
FORBIDDEN_ENERGY = 1e4  # gives a label zero probability
KNOWN_LABEL_ENERGY = 50  # the penalty for contradicting a known label
INITIAL_ENERGY = 4.0  # starts each ReLU energy well inside its linear range

BUCKET_FACE_COUNTS = (CORE_SIZE, 16, 32)  # examples are batched by face count, to limit padding


class PairwiseCrf(nn.Module):
    """Inference for binary labels.

    Its methods take `unary` (batch, n, 2), `pairwise` (batch, n, n, 2, 2) and `present` (batch, n),
    which is 0 for padding. n must be at least `core_size`.
    """

    labelings: Tensor  # (2^core_size, core_size)

    def __init__(self, core_size: int = CORE_SIZE) -> None:
        super().__init__()
        self.core_size = core_size
        bits = (torch.arange(2**core_size)[:, None] >> torch.arange(core_size)) & 1
        self.register_buffer("labelings", bits.float(), persistent=False)

    def compute_marginals(self, unary: Tensor, pairwise: Tensor, present: Tensor) -> Tensor:
        """Return p(t_i = 1), shaped (batch, n)."""
        cost, coupling, core = self._to_quadratic_form(unary, pairwise, present)
        energy, conditional_cost = self._enumerate_core(cost, coupling, core)
        probability = torch.softmax(-energy, dim=1)[:, None]  # (batch, 1, labelings)
        inner = probability @ self.labelings @ core
        outer = probability @ torch.sigmoid(-conditional_cost)
        return (inner + outer * (1 - core.sum(1, keepdim=True)))[:, 0]

    def compute_log_likelihood(
        self, unary: Tensor, pairwise: Tensor, present: Tensor, labels: Tensor
    ) -> Tensor:
        """Return log p(`labels`), shaped (batch,). A label is 0, 1, or -1 to marginalize it."""
        cost, coupling, core = self._to_quadratic_form(unary, pairwise, present)
        free_energy, _ = self._enumerate_core(cost, coupling, core)
        clamped_energy, _ = self._enumerate_core(cost, coupling, core, labels)
        return torch.logsumexp(-clamped_energy, dim=1) - torch.logsumexp(-free_energy, dim=1)

    def _to_quadratic_form(
        self, unary: Tensor, pairwise: Tensor, present: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return cost, coupling, and the core as a one-hot (batch, core_size, n) selection.

        E = constant + sum_i cost_i t_i + sum_{i<j} coupling_ij t_i t_j.
        """
        if not torch.jit.is_tracing() and (
            unary.shape[1] < self.core_size
            or pairwise.shape != (*present.shape, present.shape[1], 2, 2)
        ):
            raise ValueError(
                f"expected pairwise of shape (batch, n, n, 2, 2) with n >= {self.core_size} "
                f"padded faces, got {tuple(pairwise.shape)}"
            )
        position = torch.cumsum(torch.ones_like(present), dim=1)  # 1 to n
        pairs = present[:, :, None] * present[:, None] * (position[:, :, None] != position[:, None])
        p00, p01, p10, p11 = (pairwise.flatten(3) * pairs[..., None]).unbind(3)  # (batch, n, n)
        cost = unary[..., 1] - unary[..., 0] + (p10 - p00).sum(2) + (p01 - p00).sum(1)
        cost = cost * present + FORBIDDEN_ENERGY * (1 - present)
        coupling = p11 - p10 - p01 + p00
        # The most probable subjects form the core, so the order of the faces does not matter.
        core_indexes = torch.topk(-cost, self.core_size, dim=1).indices
        core = (core_indexes[:, :, None] + 1 == position[:, None]).float()
        return cost, coupling + coupling.transpose(1, 2), core

    def _enumerate_core(
        self, cost: Tensor, coupling: Tensor, core: Tensor, labels: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return each core labeling's marginal energy, and each face's cost given that labeling."""
        assignments = self.labelings @ core  # (batch, labelings, n)
        interaction = self.labelings @ (core @ coupling)
        in_core = core.sum(1, keepdim=True)
        conditional_cost = cost[:, None] + interaction
        outer = -nn.functional.softplus(-conditional_cost)
        inner = assignments * (cost[:, None] + interaction / 2)
        if labels is not None:
            labels = labels[:, None]
            outer = torch.where(labels < 0, outer, labels * conditional_cost)
            inner = inner + FORBIDDEN_ENERGY * in_core * (labels == 1 - assignments)
        return (inner + (1 - in_core) * outer).sum(2), conditional_cost


class DnnCrf(nn.Module):
    """The two-branch network. Its submodule names become node names in the exported graph."""

    def __init__(
        self, motion_width: int, appearance_width: int, head: Head = "crf", dropout: float = 0.15
    ) -> None:
        super().__init__()
        self.head = head
        self.motion = nn.Sequential(nn.Linear(motion_width, BRANCH_WIDTH), nn.ReLU())
        self.appearance = nn.Sequential(nn.Linear(appearance_width, BRANCH_WIDTH // 2), nn.ReLU())
        self.join = nn.Sequential(
            nn.Dropout(dropout),
            nn.Linear(BRANCH_WIDTH + BRANCH_WIDTH // 2, FUSION_WIDTH),
            nn.ReLU(),
            nn.Dropout(dropout),
        )
        self.unary = nn.Linear(FUSION_WIDTH, 2)
        # One linear map of the concatenation [f_i, f_j], split so that it costs O(n), not O(n^2).
        self.pair_first = nn.Linear(FUSION_WIDTH, 4)
        self.pair_second = nn.Linear(FUSION_WIDTH, 4, bias=False)
        nn.init.constant_(self.unary.bias, INITIAL_ENERGY)
        nn.init.constant_(self.pair_first.bias, INITIAL_ENERGY / 4)

    def forward(self, motion: Tensor, appearance: Tensor, present: Tensor) -> tuple[Tensor, Tensor]:
        """Return the unary (batch, n, 2) and pairwise (batch, n, n, 2, 2) energies.

        `motion` and `appearance` are (batch, n, width); `present` (batch, n) is 0 for padding.
        """
        faces = self.join(torch.cat([self.motion(motion), self.appearance(appearance)], dim=-1))
        unary = self.unary(faces) if self.head == "softmax" else torch.relu(self.unary(faces))
        pairwise = torch.relu(self.pair_first(faces)[:, :, None] + self.pair_second(faces)[:, None])
        # Averaged over the other faces; in a crowd, a sum would dominate the unary terms.
        weight = float(self.head == "crf") / (present.sum(1) - 1).clamp(min=1)
        pairwise = pairwise * weight[:, None, None, None]
        return unary, torch.stack([pairwise[..., :2], pairwise[..., 2:]], dim=3)


class Ensemble(nn.Module):
    """Independently trained networks, whose energies are averaged in one CRF."""

    def __init__(self, members: list[DnnCrf]) -> None:
        super().__init__()
        self.members = nn.ModuleList(members)
        self.crf = PairwiseCrf()

    def forward(self, motion: Tensor, appearance: Tensor, present: Tensor, known: Tensor) -> Tensor:
        """Return each face's probability of being a subject, shaped (batch, n).

        `known` (batch, n) is 1 for a known subject, -1 for a known passer-by and 0 otherwise.
        """
        energies = [member(motion, appearance, present) for member in self.members]
        unary, pairwise = (torch.stack(terms).mean(0) for terms in zip(*energies, strict=True))
        penalty = KNOWN_LABEL_ENERGY * torch.stack([torch.relu(known), torch.relu(-known)], dim=-1)
        return self.crf.compute_marginals(unary + penalty, pairwise, present)


def export_onnx(
    ensemble: Ensemble, input_widths: tuple[int, int], metadata: dict[str, str]
) -> bytes:
    """Return `ensemble` as a serialized ONNX model with the properties in `metadata`.

    `input_widths` holds the motion and appearance feature counts.
    """
    import onnx

    input_names = ["motion", "appearance", "present", "known"]
    face_count = CORE_SIZE + 2
    example_inputs = (
        *(torch.rand(2, face_count, width) for width in input_widths),
        torch.ones(2, face_count),
        torch.zeros(2, face_count),
    )
    buffer = io.BytesIO()
    # The tracing exporter is deprecated, but it needs no extra package and is deterministic.
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            ensemble.eval(),
            example_inputs,
            buffer,  # type: ignore[arg-type]
            input_names=input_names,
            output_names=["subject"],
            dynamic_axes={name: {0: "moments", 1: "faces"} for name in [*input_names, "subject"]},
            opset_version=17,
            dynamo=False,
        )
    model = onnx.load_model_from_string(buffer.getvalue())
    onnx.helper.set_model_props(model, metadata)
    return bytes(model.SerializeToString())


@dataclass(frozen=True)
class OptimizerConfig:
    """Hyperparameters for training one network."""

    head: Head = "crf"
    steps: int = 1500
    learning_rate: float = 4e-3  # the peak of a one-cycle schedule
    warmup_fraction: float = 0.1
    weight_decay: float = 0.05
    batch_size: int = 48  # examples, on average
    feature_noise: float = 0.25  # standard deviation of the noise added to the inputs
    max_gradient_norm: float = 5


DEFAULT_OPTIMIZER_CONFIG = OptimizerConfig()


@dataclass(frozen=True)
class TrainingPreset:
    """The size of a training run."""

    scene_count: int = 5000
    ensemble_size: int = 4
    optimizer: OptimizerConfig = DEFAULT_OPTIMIZER_CONFIG


FULL_PRESET = TrainingPreset()
QUICK_PRESET = TrainingPreset(600, 1, OptimizerConfig(steps=200))


@dataclass(frozen=True)
class ExamplePool:
    """Examples as padded tensors, with sampling weights that give each clip the same total."""

    # By padded face count: [motion, appearance, present, labels], and cumulative sampling weights.
    buckets: dict[int, tuple[list[Tensor], Array]]

    @classmethod
    def from_clips(cls, clips: Sequence[Sequence[TrainingExample]]) -> Self:
        """Return a pool of the examples in `clips`, which holds one sequence per clip."""
        clip_count = sum(map(bool, clips))
        weighted_examples: dict[int, list[tuple[TrainingExample, float]]] = {}
        for clip in clips:
            for example in clip:
                face_count = next(
                    (count for count in BUCKET_FACE_COUNTS if len(example.labels) <= count),
                    BUCKET_FACE_COUNTS[-1],
                )
                weight = 1 / clip_count / len(clip)
                weighted_examples.setdefault(face_count, []).append((example, weight))
        buckets = {}
        for face_count, entries in weighted_examples.items():
            examples, weights = zip(*entries, strict=True)
            buckets[face_count] = _to_tensors(examples, face_count), np.cumsum(weights)
        return cls(buckets)

    @property
    def input_widths(self) -> tuple[int, int]:
        """The motion and appearance feature counts."""
        (motion, appearance, *_), _ = next(iter(self.buckets.values()))
        return motion.shape[2], appearance.shape[2]

    def sample_batch(self, batch_size: int, rng: np.random.Generator) -> Iterator[list[Tensor]]:
        """Yield about `batch_size` random examples, as one list of tensors per bucket."""
        for face_count in sorted(self.buckets):
            tensors, cumulative_weights = self.buckets[face_count]
            bucket_weight = cumulative_weights[-1]
            count = int(batch_size * bucket_weight + rng.random())  # stochastic rounding
            rows = np.searchsorted(cumulative_weights, rng.uniform(0, bucket_weight, count))
            if count:
                yield [tensor[torch.from_numpy(rows)] for tensor in tensors]


def _to_tensors(examples: Sequence[TrainingExample], face_count: int) -> list[Tensor]:
    """Return motion, appearance, present and labels, padded or truncated to `face_count` faces."""
    rows = []
    for example in examples:
        faces = np.argsort(-example.labels, kind="stable")[:face_count]  # subjects first
        motion, appearance = example.sample.motion[faces], example.sample.appearance[faces]
        rows.append((motion, appearance, np.ones(len(faces)), example.labels[faces]))
    return [
        torch.from_numpy(pad_and_stack(list(column), face_count))
        for column in zip(*rows, strict=True)
    ]


def simulate_examples(scene_count: int, samples_per_scene: int = 6) -> list[list[TrainingExample]]:
    """Return up to `samples_per_scene` examples for each seed below `scene_count`."""
    return [extract_examples(simulate_clip(seed), samples_per_scene) for seed in range(scene_count)]


def train_network(pool: ExamplePool, config: OptimizerConfig, seed: int) -> DnnCrf:
    """Return a network trained on `pool`, in evaluation mode. `seed` determines the result."""
    torch.manual_seed(seed)
    torch.set_num_threads(1)  # the tensors are small, and one thread is exactly reproducible
    network, crf = DnnCrf(*pool.input_widths, config.head), PairwiseCrf()
    optimizer = torch.optim.AdamW(
        network.parameters(), config.learning_rate, weight_decay=config.weight_decay, fused=True
    )
    scheduler = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, config.learning_rate, config.steps, pct_start=config.warmup_fraction
    )
    rng = np.random.default_rng(seed)
    for _ in range(config.steps):
        loss = torch.zeros(())
        for motion, appearance, present, labels in pool.sample_batch(config.batch_size, rng):
            noisy_features = (
                features + config.feature_noise * torch.randn_like(features)
                for features in (motion, appearance)
            )
            unary, pairwise = network(*noisy_features, present)
            log_likelihood = crf.compute_log_likelihood(unary, pairwise, present, labels)
            loss = loss - log_likelihood.sum() / config.batch_size
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), config.max_gradient_norm)
        optimizer.step()
        scheduler.step()
    logger.debug("trained the %s head for %d steps, seed %d", config.head, config.steps, seed)
    return network.eval()


def train_ensemble(scenes: list[list[TrainingExample]], preset: TrainingPreset) -> bytes:
    """Return `preset.ensemble_size` networks trained on `scenes`, with their CRF, as ONNX."""
    pool = ExamplePool.from_clips(scenes)
    members = [train_network(pool, preset.optimizer, seed) for seed in range(preset.ensemble_size)]
    return export_onnx(Ensemble(members), pool.input_widths, {"core": str(CORE_SIZE)})
