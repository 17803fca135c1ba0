#!/usr/bin/env python3
"""Seeded scalers, linear models and tree ensembles of `ai.onnx.ml`, against ONNX Runtime."""

import random
from collections import defaultdict
from typing import Any

import numpy as np
from onnx.numpy_helper import from_array

from calls import Call, between, choice, ints, normal, seeded, several
from harness import main

FEATURES = 4
MODES = ["LEQ", "LT", "GTE", "GT", "EQ", "NEQ"]
TRANSFORMS = ["NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO"]


def classical(operator: str, x: np.ndarray, opset: int = 1, **attributes: Any) -> Call:
    return Call(
        f"ai.onnx.ml.{operator}", opset, [x], attributes, 1 + operator.endswith("Classifier")
    )


def floats(count: int) -> list[float]:
    return [float(x) for x in normal(count)]


def samples() -> np.ndarray:
    """Whole numbers, so that many equal a threshold, and a few that are missing or infinite."""
    x = (2 * normal(16, FEATURES)).round()
    x.flat[several(6, 0, x.size - 1)] = [np.nan] * 4 + [np.inf, -np.inf]
    return x


def features() -> Call:
    x, whole = normal(5, FEATURES), ints(several(10, -2, 3)).reshape(5, 2)
    x[0], count = 0, choice([1, FEATURES])
    missing = {"replaced_value_float": choice([np.nan, 0.0]), "imputed_value_floats": floats(count)}
    return choice(
        [
            classical(
                "Scaler",
                choice([x, x.astype("f8"), ints(9 * x)]),
                offset=floats(count),
                scale=floats(count),
            ),
            classical("Normalizer", x, norm=choice(["MAX", "L1", "L2"])),
            classical("Imputer", samples(), 1, **missing),
            classical("Imputer", whole, replaced_value_int64=1, imputed_value_int64s=[7, 8]),
            classical("Binarizer", x.round(), threshold=1.0),
            classical("OneHotEncoder", choice([whole, whole.astype("f4")]), cats_int64s=[3, -1, 0]),
            classical(
                "LabelEncoder",
                whole,
                2,
                keys_int64s=[3, -1],
                values_floats=floats(2),
                default_float=9.0,
            ),
            classical(
                "LabelEncoder", samples(), 4, keys_floats=[np.nan, 1.0], values_int64s=[5, 6]
            ),
            Call("ai.onnx.ml.ArrayFeatureExtractor", 1, [choice([x, x[1]]), ints([[3], [0]])]),
            Call("ai.onnx.ml.FeatureVectorizer", 1, [x, x[:, :2]], {"inputdimensions": [3, 4]}),
        ]
    )


def linear() -> Call:
    count = between(1, 4)
    x = choice([normal(6, FEATURES), normal(FEATURES)])
    attributes: dict[str, Any] = {
        "coefficients": floats(count * FEATURES),
        "intercepts": floats(count),
    }
    attributes["post_transform"] = choice(TRANSFORMS)
    if choice([True, False, False]):
        return classical("LinearRegressor", x, targets=count, **attributes)
    labels = random.sample(range(9), max(count, 2))
    return classical("LinearClassifier", x, classlabels_ints=labels, **attributes)


def trees(votes: str, targets: list[list[int]], least: float) -> dict[str, Any]:
    """The attributes of a tree for each list of `targets`, with weights from `least` on."""
    lists: dict[str, list[Any]] = defaultdict(list)
    for tree, voted in enumerate(targets):
        count, splits = 1, between(1, 9)
        for at in range(2 * splits + 1):
            is_leaf = count > 2 * splits or (at + 1 < count and choice([True, False, False]))
            entry = {"treeids": tree, "nodeids": at, "featureids": between(0, FEATURES - 1)}
            entry |= {
                "truenodeids": 0 if is_leaf else count,
                "falsenodeids": 0 if is_leaf else count + 1,
            }
            for name, value in (entry | {"missing_value_tracks_true": between(0, 1)}).items():
                lists[f"nodes_{name}"].append(value)
            lists["nodes_modes"].append("LEAF" if is_leaf else f"BRANCH_{choice(MODES)}")
            lists["nodes_values"].append(float(between(-2, 2)))
            count += 0 if is_leaf else 2
            for target in voted if is_leaf else []:
                weight = random.uniform(least, 1) / len(targets)
                for name, item in {
                    "treeids": tree,
                    "nodeids": at,
                    "ids": target,
                    "weights": weight,
                }.items():
                    lists[f"{votes}_{name}"].append(item)
    return dict(lists)


def tree_regressor() -> Call:
    count = between(1, 3)
    targets = [random.sample(range(count), between(1, count)) for _ in range(between(1, 5))]
    attributes = trees("target", targets, 0)
    # ONNX Runtime, unlike the reference, drops the base of a target that has no vote.
    if len(set(attributes["target_ids"])) == count and choice([True, False]):
        attributes["base_values"] = floats(count)
    attributes["aggregate_function"] = choice(["SUM", "AVERAGE", "MIN", "MAX"])
    attributes["post_transform"] = choice(
        TRANSFORMS if "base_values" in attributes else ["NONE", "PROBIT"]
    )
    x = samples().astype(choice(["f4", "f8"]))
    return classical("TreeEnsembleRegressor", x, 3, n_targets=count, **attributes)


def tree_classifier() -> Call:
    """A random forest or boosted trees, as exporters write them for two classes and for more."""
    count, is_boosted = between(2, 4), choice([True, False])
    scored = list(range(count)) if count > 2 else [0]
    if is_boosted:
        attributes = trees("class", [[target] for target in scored] * 3, -1)
        attributes |= {"base_values": floats(len(scored)), "post_transform": choice(TRANSFORMS)}
    else:
        attributes = trees("class", [scored] * 4, 0)
    labels = random.sample(range(9), count)
    return classical(
        "TreeEnsembleClassifier", samples(), 3, classlabels_int64s=labels, **attributes
    )


def tree_ensemble() -> Call:
    """Two full trees of three splits, some of which ask for members of a set."""
    dtype, modes = choice(["f4", "f8"]), [choice([between(0, 5), 6]) for _ in range(6)]
    sets = [[*random.sample(range(-4, 5), between(1, 6)), np.nan] for mode in modes if mode == 6]
    tensors = {
        "nodes_modes": np.array(modes, "u1"),
        "nodes_splits": np.array(several(6, -1, 1), dtype),
        "leaf_weights": normal(8).astype(dtype),
    } | ({"membership_values": np.concatenate(sets).astype(dtype)} if sets else {})
    attributes: dict[str, Any] = {name: from_array(array) for name, array in tensors.items()}
    attributes |= {"nodes_truenodeids": [1, 0, 2, 4, 4, 6], "nodes_trueleafs": [0, 1, 1] * 2}
    attributes |= {"nodes_falsenodeids": [2, 1, 3, 5, 5, 7], "nodes_falseleafs": [0, 1, 1] * 2}
    attributes |= {"nodes_featureids": several(6, 0, 3), "leaf_targetids": several(8, 0, 2)}
    attributes |= {"nodes_missing_value_tracks_true": several(6, 0, 1), "tree_roots": [0, 3]}
    # ONNX Runtime swaps the standard's numbers 1 and 2, for softmax and the logistic function.
    attributes |= {"aggregate_function": between(0, 3), "post_transform": choice([0, 3])}
    return classical("TreeEnsemble", samples().astype(dtype), 5, n_targets=3, **attributes)


if __name__ == "__main__":
    main(
        seeded([features], 40)
        + seeded([linear, tree_regressor, tree_classifier, tree_ensemble], 12),
        __doc__,
    )
