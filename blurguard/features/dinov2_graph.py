"""Builds DINOv2-small, twelve transformer blocks, as an ONNX graph from its published weights."""

from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from safetensors.numpy import load

from blurguard.features.dinov2 import BLOCK_COUNT, HEAD_COUNT, PATCH_SIZE_PX, TOKEN_WIDTH
from blurguard.utils.geometry import Array, as_float32

TRAINED_PATCHES_PER_SIDE = 37
RGB_MEAN = np.array([0.485, 0.456, 0.406])
RGB_STD = np.array([0.229, 0.224, 0.225])
LAYER_NORM_EPSILON = 1e-6
OPSET_VERSION = 20
IR_VERSION = 9
# Seven bits. With eight, the sums overflow on CPUs without VNNI, whose tokens would then differ
# from those that the classifier was trained on.
MAX_QUANTIZED_WEIGHT = 63


def build_dinov2_graph(weights_path: Path, quantized: bool = True) -> bytes:
    """Return the serialized ONNX model for the safetensors file at `weights_path`.

    Input `picture`: (height, width, 3) BGR bytes, with sides that are multiples of the patch size.
    Output `tokens`: (1 + patches, TOKEN_WIDTH), class token first. Output `attention`:
    (BLOCK_COUNT * HEAD_COUNT, 1 + patches), the class token's attention to each token.
    If `quantized`, the linear layers use integer arithmetic.
    """
    builder = _GraphBuilder(load(weights_path.read_bytes()), quantized)
    tokens, block_attentions = builder.add_embedding("picture"), []
    for index in range(BLOCK_COUNT):
        tokens, attention = builder.add_block(tokens, f"encoder.layer.{index}")
        block_attentions.append(attention)
    builder.add("Identity", builder.add_layer_norm(tokens, "layernorm"), name="tokens")
    builder.add("Concat", *block_attentions, axis=0, name="attention")
    inputs = [helper.make_tensor_value_info("picture", TensorProto.UINT8, ("height", "width", 3))]
    outputs = [
        helper.make_tensor_value_info(name, TensorProto.FLOAT, None)
        for name in ("tokens", "attention")
    ]
    model = helper.make_model(
        helper.make_graph(builder.nodes, "dinov2-small", inputs, outputs, builder.initializers),
        opset_imports=[helper.make_opsetid("", OPSET_VERSION)],
        ir_version=IR_VERSION,
    )
    return bytes(model.SerializeToString())


class _GraphBuilder:
    """Each `add` method appends nodes, and returns the name of the tensor that they compute."""

    def __init__(self, weights: dict[str, Array], quantized: bool) -> None:
        self._weights = weights
        self._quantized = quantized
        self._name_counter = count()
        self.nodes: list[onnx.NodeProto] = []
        self.initializers: list[TensorProto] = []

    def add(self, operator: str, *inputs: Any, name: str = "", **attributes: Any) -> str:
        """Add one node. Each of `inputs` is a tensor name, an array, or a list of integers."""
        name = name or self._generate_name()
        input_names = [self._register_input(value) for value in inputs]
        self.nodes.append(helper.make_node(operator, input_names, [name], **attributes))
        return name

    def add_embedding(self, image: str) -> str:
        """Add the patch and position embeddings, with BGR order and normalization folded in."""
        kernel, bias = self._get_parameters("embeddings.patch_embeddings.projection")
        kernel = kernel / RGB_STD[:, None, None]
        bias = as_float32(bias - np.einsum("ocyx,c->o", kernel, RGB_MEAN))
        kernel = as_float32(kernel[:, ::-1] / 255)
        planes = self.add("Transpose", self.add("Unsqueeze", image, [0]), perm=(0, 3, 1, 2))
        planes = self.add("Cast", planes, to=TensorProto.FLOAT)
        grid = self.add("Conv", planes, kernel, bias, strides=(PATCH_SIZE_PX, PATCH_SIZE_PX))

        side = TRAINED_PATCHES_PER_SIDE
        all_positions = self._weights["embeddings.position_embeddings"][0]
        class_position, trained_positions = np.split(all_positions, [1])
        trained_positions = trained_positions.T.reshape(1, TOKEN_WIDTH, side, side)
        resize_y, resize_x = (self._add_resize_matrix(grid, axis) for axis in (2, 3))
        positions = self.add("MatMul", resize_y, trained_positions)
        positions = self.add("MatMul", positions, self.add("Transpose", resize_x))
        patches = self.add("Reshape", self.add("Add", grid, positions), [TOKEN_WIDTH, -1])
        class_token = self._weights["embeddings.cls_token"][0] + class_position
        return self.add("Concat", class_token, self.add("Transpose", patches), axis=0)

    def add_layer_norm(self, tokens: str, layer: str) -> str:
        parameters = self._get_parameters(layer)
        return self.add("LayerNormalization", tokens, *parameters, epsilon=LAYER_NORM_EPSILON)

    def add_block(self, tokens: str, block: str) -> tuple[str, str]:
        """Add one transformer block. Returns its tokens and the class token's attention."""
        normalized = self.add_layer_norm(tokens, f"{block}.norm1")
        attended, attention = self._add_attention(normalized, block)
        residual = self._add_scaled_linear(
            attended, f"{block}.attention.output.dense", f"{block}.layer_scale1"
        )
        tokens = self.add("Add", tokens, residual)
        normalized = self.add_layer_norm(tokens, f"{block}.norm2")
        hidden = self._add_linear(normalized, *self._get_parameters(f"{block}.mlp.fc1"))
        hidden = self.add("Gelu", hidden)
        residual = self._add_scaled_linear(hidden, f"{block}.mlp.fc2", f"{block}.layer_scale2")
        return self.add("Add", tokens, residual), attention

    def _add_resize_matrix(self, grid: str, axis: int) -> str:
        """Add cubic resizing along `axis` as a matrix; `Resize` costs a sixth of an inference."""
        side = self.add("Shape", grid, start=axis, end=axis + 1)
        shape = self.add("Concat", side, [TRAINED_PATCHES_PER_SIDE], axis=0)
        identity = as_float32(np.eye(TRAINED_PATCHES_PER_SIDE))
        return self.add("Resize", identity, "", "", shape, mode="cubic")

    def _add_attention(self, tokens: str, block: str) -> tuple[str, str]:
        projections = [
            self._get_parameters(f"{block}.attention.attention.{name}")
            for name in ("query", "key", "value")
        ]
        matrix, bias = (np.concatenate(arrays) for arrays in zip(*projections, strict=True))
        for array in (matrix, bias):  # fold the softmax temperature into the query projection
            array[:TOKEN_WIDTH] *= (TOKEN_WIDTH // HEAD_COUNT) ** -0.5
        heads = self.add("Reshape", self._add_linear(tokens, matrix, bias), [0, 3 * HEAD_COUNT, -1])
        heads = self.add("Transpose", heads, perm=(1, 0, 2))
        queries, keys, values = self._add_multi_output("Split", heads, 3, axis=0, num_outputs=3)
        logits = self.add("MatMul", queries, self.add("Transpose", keys, perm=(0, 2, 1)))
        attention = self.add("Softmax", logits, axis=-1)
        attended = self.add("Transpose", self.add("MatMul", attention, values), perm=(1, 0, 2))
        attended = self.add("Reshape", attended, [0, -1])
        class_index = np.array(0, np.int64)
        return attended, self.add("Gather", attention, class_index, axis=1)

    def _add_scaled_linear(self, tokens: str, layer: str, layer_scale: str) -> str:
        matrix, bias = self._get_parameters(layer)
        gains = self._weights[f"{layer_scale}.lambda1"]
        return self._add_linear(tokens, matrix * gains[:, None], bias * gains)

    def _add_linear(self, tokens: str, matrix: Array, bias: Array) -> str:
        if not self._quantized:
            return self.add("Add", self.add("MatMul", tokens, matrix.T), bias)
        max_weights = np.abs(matrix).max(axis=1)
        weight_scales = max_weights / MAX_QUANTIZED_WEIGHT + np.finfo(np.float32).tiny
        int_weights = np.round(matrix.T / weight_scales).astype(np.int8)
        weight_zero_points = np.zeros(len(weight_scales), np.int8)
        int_tokens, scale, zero_point = self._add_multi_output("DynamicQuantizeLinear", tokens, 3)
        sums = self.add("MatMulInteger", int_tokens, int_weights, zero_point, weight_zero_points)
        sums = self.add("Cast", sums, to=TensorProto.FLOAT)
        output_scales = self.add("Mul", scale, as_float32(weight_scales))
        return self.add("Add", self.add("Mul", sums, output_scales), bias)

    def _add_multi_output(
        self, operator: str, input_name: str, output_count: int, **attributes: Any
    ) -> list[str]:
        names = [self._generate_name() for _ in range(output_count)]
        self.nodes.append(helper.make_node(operator, [input_name], names, **attributes))
        return names

    def _register_input(self, value: Any) -> str:
        if isinstance(value, str):
            return value
        name = self._generate_name()
        array = np.array(value, np.int64) if isinstance(value, list) else value
        self.initializers.append(numpy_helper.from_array(array, name))
        return name

    def _generate_name(self) -> str:
        return f"v{next(self._name_counter)}"

    def _get_parameters(self, layer: str) -> tuple[Array, Array]:
        return self._weights[f"{layer}.weight"], self._weights[f"{layer}.bias"]
