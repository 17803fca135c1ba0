#!/usr/bin/env python3
"""Models as ONNX Runtime's optimizers, its model builder and skl2onnx write them.

ONNX Runtime is the judge. Needs the packages in benches/suite/requirements.txt, and also
onnxruntime-genai and skl2onnx.
"""

import contextlib
import itertools
import sys
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import skl2onnx
import torch
import transformers
from onnxruntime.transformers.optimizer import optimize_model
from onnxruntime_genai.models.builder import create_model, parse_extra_options
from sklearn import ensemble, impute, linear_model, neighbors, preprocessing
from sklearn.pipeline import make_pipeline

from architectures import ARCHITECTURES, DECODER, exported, instantiated
from harness import Case, main

# The name that the optimizer of transformers has for each architecture's fusions.
FUSIONS = {"bert": "bert", "gpt2": "gpt2", "bart": "bart", "t5": "t5", "vit": "vit", "swin": "swin"}
BUILT = ["Llama", "Mistral", "Qwen2", "Qwen3", "Gemma2", "Phi3"]
WINDOW = 4


def judged(name: str, model: onnx.ModelProto, inputs: dict[str, np.ndarray]) -> Case:
    session = onnxruntime.InferenceSession(model.SerializeToString())
    expected = {}
    for output, result in zip(session.get_outputs(), session.run(None, inputs), strict=True):
        if isinstance(result, list):  # a ZipMap's
            result = np.array([list(row.values()) for row in result], np.float32)
        expected[output.name] = result
    largest = max(float(abs(result).max()) for result in expected.values())
    return Case(name, model, inputs, expected, 1e-3, 1e-4 * largest)


def optimized(folder: Path) -> Iterator[Case]:
    for name in [*FUSIONS, "llama", "resnet", "mobilenet", "convnext"]:
        architecture = ARCHITECTURES[name]
        traced, run = architecture.inputs(2, 9), architecture.inputs(3, 14)
        model = exported(instantiated(architecture), traced, run, dynamo=False)
        inputs = {key: tensor.numpy() for key, tensor in run.items()}
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
        options.optimized_model_filepath = str(folder / f"{name}.onnx")
        onnxruntime.InferenceSession(model.SerializeToString(), options)
        yield judged(f"{name}_extended", onnx.load(options.optimized_model_filepath), inputs)
        if name in FUSIONS:
            fused = optimize_model(model, FUSIONS[name], opt_level=0)
            yield judged(f"{name}_fused", fused.model, inputs)


def built(folder: Path) -> Iterator[Case]:
    """Each decoder on a prompt, and on one more token with the prompt's cache."""
    for name in BUILT:
        kind = getattr(transformers, f"{name}ForCausalLM")
        sizes = DECODER | {"hidden_size": 64, "head_dim": 16, "eos_token_id": 1, "bos_token_id": 2}
        config = kind.config_class(initializer_range=0.2, sliding_window=WINDOW, **sizes)
        source, target = str(folder / name), folder / f"{name}_onnx"
        kind(config).save_pretrained(source)
        transformers.BertTokenizer().save_pretrained(source)  # the builder needs one
        arguments = ("", source, str(target), "fp32", "cpu", str(folder / "cache"))
        create_model(*arguments, **parse_extra_options(*arguments, ["hf_token=false"]))
        model = onnx.load(target / "model.onnx")
        names = [value.name for value in model.graph.input]
        cache: dict[str, np.ndarray] = {}
        for node in (node for node in model.graph.node if node.op_type == "GroupQueryAttention"):
            slides = any(a.name == "sliding_window_cache" and a.i for a in node.attribute)
            room = WINDOW if slides else 0
            cache |= dict.fromkeys(node.input[3:5], np.zeros((2, 2, room, 16), np.float32))
        for stage, length, total in (("prompt", 7, 7), ("token", 1, 8)):
            inputs = {"input_ids": np.random.default_rng(0).integers(3, 100, (2, length))}
            inputs["attention_mask"] = np.ones((2, total), np.int64)
            inputs["position_ids"] = np.tile(np.arange(total - length, total), (2, 1))
            case = judged(f"{name}_{stage}", model, {key: (inputs | cache)[key] for key in names})
            cache = {key: case.expected[key.replace("past_key_values", "present")] for key in cache}
            yield case


def fitted() -> Iterator[Case]:
    x = np.random.default_rng(0).standard_normal((300, 6), np.float32)
    score = x[:, 0] * x[:, 1] + x[:, 2]
    classifiers = [
        linear_model.LogisticRegression(),
        ensemble.RandomForestClassifier(8),
        ensemble.GradientBoostingClassifier(n_estimators=8),
        neighbors.KNeighborsClassifier(),
    ]
    regressors = [
        linear_model.Ridge(),
        ensemble.ExtraTreesRegressor(8),
        ensemble.GradientBoostingRegressor(n_estimators=8),
    ]
    targets = {"two": 3 + 4 * (score > 0), "three": np.digitize(score, [-1, 1])}
    jobs = [*itertools.product(classifiers, targets), *itertools.product(regressors, ["real"])]
    for estimator, target in jobs:
        steps = [impute.SimpleImputer(), preprocessing.StandardScaler(), estimator]
        pipeline = make_pipeline(*steps).fit(x[:200], targets.get(target, score)[:200])
        model = skl2onnx.to_onnx(pipeline, x[:1])
        samples = np.where(x[200:] > 2, np.float32("nan"), x[200:])
        yield judged(f"{type(estimator).__name__}_{target}", model, {"X": samples})


def cases() -> list[Case]:
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    np.random.seed(0)
    with tempfile.TemporaryDirectory() as name, contextlib.redirect_stdout(sys.stderr):
        return [*optimized(Path(name)), *built(Path(name)), *fitted()]


if __name__ == "__main__":
    main(cases(), __doc__)
