"""Rewrites YuNet's published ONNX graph so that it computes the same values faster."""

from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from blurguard.utils.geometry import Array

HEAD_NAMES = ("cls", "obj", "bbox", "kps")  # with 1, 1, 4 and 10 channels
CHANNEL_COUNT = 16
LEVEL_COUNT = 3


def build_yunet_graph(path: Path) -> bytes:
    """Return the serialized, optimized form of the ONNX model at `path`.

    Input `picture`: (batch, 1, height, 3 * width) interleaved BGR bytes, with height and width
    multiples of 32. Output `cells`: (batch, 16, anchor count), the raw channels of `HEAD_NAMES`
    for the anchors of each pyramid level in turn.
    """
    model = onnx.load_model_from_string(path.read_bytes())
    weights = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    stem, *later_nodes = model.graph.node
    class_heads = {
        node.input[1]: node for node in later_nodes if "multi_level_cls" in node.input[-1]
    }
    backbone = later_nodes[: later_nodes.index(next(iter(class_heads.values())))]
    nodes = [*_build_interleaved_stem(stem, weights), *backbone]
    for level in range(LEVEL_COUNT):
        features = class_heads[_format_parameter_name("cls", level, "conv1.weight")].input[0]
        nodes += _build_fused_heads(features, level, weights)
    level_outputs = [f"{level}.flat" for level in range(LEVEL_COUNT)]
    nodes.append(helper.make_node("Concat", level_outputs, ["cells"], axis=2))
    used_names = {name for node in nodes for name in node.input}
    graph = helper.make_graph(
        nodes,
        "yunet",
        [helper.make_tensor_value_info("picture", TensorProto.UINT8, ("n", 1, "rows", "bytes"))],
        [helper.make_tensor_value_info("cells", TensorProto.FLOAT, ("n", CHANNEL_COUNT, "count"))],
        [numpy_helper.from_array(weights[name], name) for name in weights if name in used_names],
    )
    model.graph.CopyFrom(graph)
    return bytes(model.SerializeToString())


def _format_parameter_name(head: str, level: int, name: str) -> str:
    return f"bbox_head.multi_level_{head}.{level}.{name}"


def _build_interleaved_stem(
    stem: onnx.NodeProto, weights: dict[str, Array]
) -> list[onnx.NodeProto]:
    """Return a first layer that reads interleaved pixels, not planes. Updates `weights`."""
    _, kernel, bias = stem.input
    weights[kernel] = weights[kernel].transpose(0, 2, 3, 1).reshape(-1, 1, 3, 9)
    return [
        helper.make_node("Cast", ["picture"], ["levels"], to=TensorProto.FLOAT),
        helper.make_node(
            "Conv", ["levels", kernel, bias], stem.output, strides=(2, 6), pads=(1, 3, 1, 3)
        ),
    ]


def _build_fused_heads(
    features: str, level: int, weights: dict[str, Array]
) -> list[onnx.NodeProto]:
    """Return the four heads of `level` fused into one. Updates `weights`.

    SIMD kernels process up to 16 channels at once, so the fused head costs as much as a single one.
    """
    names = ["conv1.weight", "conv1.bias", "conv2.weight", "conv2.bias"]
    fused_names = [f"{level}.{name}" for name in names]
    for name, fused_name in zip(names, fused_names, strict=True):
        per_head = [weights[_format_parameter_name(head, level, name)] for head in HEAD_NAMES]
        weights[fused_name] = np.concatenate(per_head)
    weights["flat"] = np.array([0, CHANNEL_COUNT, -1], np.int64)
    pointwise, depthwise = f"{level}.mixed", f"{level}.spread"
    depthwise_inputs = [pointwise, *fused_names[2:]]
    return [
        helper.make_node("Conv", [features, *fused_names[:2]], [pointwise]),
        helper.make_node(
            "Conv", depthwise_inputs, [depthwise], group=CHANNEL_COUNT, pads=(1, 1, 1, 1)
        ),
        helper.make_node("Reshape", [depthwise, "flat"], [f"{level}.flat"]),
    ]
