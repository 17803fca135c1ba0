#!/usr/bin/env python3
"""Published architectures, shrunk and with seeded weights, against PyTorch's own results.

Each goes through both of PyTorch's exporters with named dimensions, and is run at other sizes than
it was exported at. Needs the packages in benches/suite/requirements.txt.
"""

import contextlib
import io
import sys
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import onnx
import torch
import transformers

from harness import Case, main

Inputs = dict[str, torch.Tensor]

LAYERS = {"num_hidden_layers": 2, "num_attention_heads": 4}
VISION = {"hidden_size": 32, "intermediate_size": 48, **LAYERS}
TEXT = {"vocab_size": 100, **VISION}
DECODER = {"num_key_value_heads": 2, "head_dim": 8, "pad_token_id": 0, **TEXT}
STACKS = {"d_model": 32, "vocab_size": 100, "pad_token_id": 0} | {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in (("layers", 2), ("attention_heads", 4), ("ffn_dim", 48))
}
STAGES = {"hidden_sizes": [8, 16, 24, 32], "depths": [1, 1, 2, 1]}


def text(batch: int, length: int) -> Inputs:
    mask = torch.arange(length) < length - torch.arange(batch)[:, None]
    return {"input_ids": torch.randint(3, 100, (batch, length)), "attention_mask": mask.long()}


def translation(batch: int, length: int) -> Inputs:
    return text(batch, length) | {"decoder_input_ids": torch.randint(3, 100, (batch, 5))}


def image(batch: int, _: int) -> Inputs:
    return {"pixel_values": torch.randn(batch, 3, 64, 64)}


def spectrogram(batch: int, length: int) -> Inputs:
    ids = torch.randint(3, 100, (batch, length))
    return {"input_features": torch.randn(batch, 80, 60), "decoder_input_ids": ids}


def waveform(batch: int, length: int) -> Inputs:
    return {"input_values": torch.randn(batch, 400 * length)}


@dataclass
class Architecture:
    model: str
    inputs: Callable[[int, int], Inputs]
    config: dict[str, Any] = field(default_factory=dict)


ARCHITECTURES = {
    "bert": Architecture("BertModel", text, TEXT),
    "roberta": Architecture("RobertaModel", text, TEXT),
    "mpnet": Architecture("MPNetModel", text, TEXT),
    "deberta": Architecture("DebertaV2Model", text, {"relative_attention": True, **TEXT}),
    "modernbert": Architecture("ModernBertModel", text, {"pad_token_id": 0, **TEXT}),
    "gpt2": Architecture("GPT2LMHeadModel", text, {"n_embd": 32, "vocab_size": 100, **LAYERS}),
    "llama": Architecture("LlamaForCausalLM", text, DECODER),
    "gemma2": Architecture("Gemma2ForCausalLM", text, {"sliding_window": 4, **DECODER}),
    "bloom": Architecture("BloomForCausalLM", text, {"vocab_size": 100, **LAYERS}),
    "t5": Architecture(
        "T5Model", translation, {"d_model": 32, "d_ff": 48, "num_layers": 2, "vocab_size": 100}
    ),
    "bart": Architecture("BartModel", translation, STACKS),
    "whisper": Architecture("WhisperModel", spectrogram, {"max_source_positions": 30, **STACKS}),
    "wav2vec2": Architecture("Wav2Vec2ForCTC", waveform, {"conv_dim": [16] * 7, **VISION}),
    "vit": Architecture("ViTModel", image, {"image_size": 64, **VISION}),
    "dinov2": Architecture("Dinov2Model", image, {"patch_size": 8, "image_size": 48, **VISION}),
    "swin": Architecture(
        "SwinModel",
        image,
        {
            "image_size": 64,
            "embed_dim": 12,
            "depths": [2, 2],
            "num_heads": [2, 4],
            "window_size": 4,
        },
    ),
    "convnext": Architecture("ConvNextV2Model", image, STAGES),
    "resnet": Architecture("ResNetForImageClassification", image, STAGES),
    "mobilenet": Architecture("MobileNetV2Model", image, {"depth_multiplier": 0.25}),
    "segformer": Architecture(
        "SegformerForSemanticSegmentation", image, {"num_attention_heads": [1, 2, 2, 4], **STAGES}
    ),
}


class FirstOutput(torch.nn.Module):
    def __init__(self, model: Any, names: list[str]) -> None:
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs: torch.Tensor) -> Any:
        return self.model(**dict(zip(self.names, inputs, strict=True)))[0]


def exported(module: FirstOutput, traced: Inputs, run: Inputs, dynamo: bool) -> onnx.ModelProto:
    """`module` as ONNX, with a name for each axis whose size differs between the two inputs."""
    named = {
        name: {
            axis: "length" if axis else "batch"
            for axis, size in enumerate(traced[name].shape)
            if size != run[name].shape[axis]
        }
        for name in traced
    }
    options: dict[str, Any] = {"input_names": list(traced), "output_names": ["y"], "verbose": False}
    inputs = tuple(traced.values())
    if dynamo:
        shapes = (tuple(named.values()),)
        program: Any = torch.onnx.export(module, inputs, dynamic_shapes=shapes, **options)
        return program.model_proto
    file: Any = io.BytesIO()
    torch.onnx.export(
        module, inputs, file, dynamo=False, dynamic_axes=named, opset_version=17, **options
    )
    return onnx.load_from_string(file.getvalue())


def instantiated(architecture: Architecture) -> FirstOutput:
    torch.manual_seed(0)
    kind = getattr(transformers, architecture.model)
    config = kind.config_class(use_cache=False, initializer_range=0.2, **architecture.config)
    return FirstOutput(kind(config), list(architecture.inputs(1, 1))).eval().requires_grad_(False)


def cases() -> Iterator[Case]:
    warnings.simplefilter("ignore")
    for name, architecture in ARCHITECTURES.items():
        module = instantiated(architecture)
        traced, run = architecture.inputs(2, 9), architecture.inputs(3, 14)
        expected = module(*run.values()).numpy()
        inputs = {key: tensor.numpy() for key, tensor in run.items()}
        for exporter in ("dynamo", "script"):
            try:
                with contextlib.redirect_stdout(sys.stderr):
                    model = exported(module, traced, run, exporter == "dynamo")
            except (torch.onnx.OnnxExporterError, RuntimeError) as error:
                print(
                    f"{name}_{exporter}: PyTorch cannot export it: {str(error)[:200]}",
                    file=sys.stderr,
                )
                continue
            tolerance = 1e-4 * float(abs(expected).max())
            yield Case(f"{name}_{exporter}", model, inputs, {"y": expected}, 1e-3, tolerance)


if __name__ == "__main__":
    main(cases(), __doc__)
