"""The DINOv2 ONNX graph against transformers. It is with the training tests as it needs torch."""

import numpy as np
import torch
from helpers import SAMPLE, read_frames
from safetensors.torch import load_file
from transformers import Dinov2Config, Dinov2Model

from blurguard.features.dinov2 import DINOV2, resize_to_patch_grid
from blurguard.features.dinov2_graph import RGB_MEAN, RGB_STD, build_dinov2_graph
from blurguard.runtime.model_store import locate_hub_model
from blurguard.runtime.sessions import open_session


def test_graph_tokens_match_transformers(context_encoder):
    weights_path = locate_hub_model(DINOV2, None)
    image = resize_to_patch_grid(read_frames(SAMPLE)[0])
    reference_model = Dinov2Model.from_pretrained(
        None,
        config=Dinov2Config(hidden_size=384, num_attention_heads=6, image_size=518),
        state_dict=load_file(weights_path),
    )
    normalized = (image[..., ::-1] / 255 - RGB_MEAN) / RGB_STD
    with torch.no_grad():
        batch = torch.tensor(normalized.transpose(2, 0, 1)[None], dtype=torch.float32)
        expected = reference_model(batch).last_hidden_state[0].numpy()
    for quantized, min_cosine in ((False, 0.9999), (True, 0.97)):
        session = open_session(build_dinov2_graph(weights_path, quantized))
        actual, _ = session.run(None, {session.get_inputs()[0].name: image})
        norms = np.linalg.norm(actual, axis=1) * np.linalg.norm(expected, axis=1)
        assert np.mean((actual * expected).sum(axis=1) / norms) > min_cosine
