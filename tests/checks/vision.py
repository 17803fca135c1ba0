#!/usr/bin/env python3
"""Seeded operators of vision and audio models, and their losses, against ONNX Runtime."""

import random
from typing import Any

import numpy as np

from calls import Call, between, choice, ints, maybe, normal, seeded, several
from harness import main


def grid_sampling() -> Call:
    """Half of the grids are in quarters, so that samples fall on pixels, edges and ties."""
    mode = choice(["nearest", "linear", "cubic"])
    rank = 2 if mode == "cubic" else between(2, 3)
    x, grid = normal(2, 3, *several(rank, 2, 5)), 1.5 * normal(2, *several(rank, 2, 4), rank)
    attributes: dict[str, Any] = {"mode": mode, "align_corners": between(0, 1)}
    attributes["padding_mode"] = choice(["zeros", "border", "reflection"])
    return Call(
        "GridSample", 20, [x, choice([grid, (4 * grid).round() / 4])], attributes, given=[0, 1]
    )


def affine_grid() -> Call:
    rank = between(2, 3)
    inputs = [normal(2, rank, rank + 1), ints([2, 3, *several(rank, 2, 5)])]
    return Call("AffineGrid", 20, inputs, {"align_corners": between(0, 1)})


def deformable_convolution() -> Call:
    groups, fields, window = between(1, 2), between(1, 2), several(2, 1, 3)
    strides, pads, dilations = several(2, 1, 2), several(4, 0, 1), several(2, 1, 2)
    spans = [(window[i] - 1) * dilations[i] + 1 for i in range(2)]
    result = [(6 + pads[i] + pads[2 + i] - spans[i]) // strides[i] + 1 for i in range(2)]
    taps = fields * window[0] * window[1]
    inputs = [normal(2, 4, 6, 6), normal(6, 4 // groups, *window), normal(2, 2 * taps, *result)]
    attributes = {"group": groups, "offset_group": fields, "strides": strides, "pads": pads}
    rest = [maybe(normal(6)), maybe(normal(2, taps, *result))]
    return Call(
        "DeformConv", 19, [*inputs, *rest], attributes | {"dilations": dilations}, given=[0, 2, 4]
    )


def regions() -> Call:
    """Some regions are empty, and some reach beyond the image."""
    x, count = normal(2, 3, 9, 11), between(1, 5)
    corners = (8 + 6 * normal(count, 2)).round()
    boxes, which = (
        np.hstack([corners, corners + abs(9 * normal(count, 2)).round()]),
        several(count, 0, 1),
    )
    attributes: dict[str, Any] = {"spatial_scale": choice([0.5, 0.25, 1.0])}
    if choice([True, False, False, False]):
        rows = np.column_stack([which, boxes]).astype(np.float32)
        return Call(
            "MaxRoiPool", 17, [x, rows], attributes | {"pooled_shape": [2, 4]}, given=[0, 1]
        )
    attributes |= {"output_height": 2, "output_width": 4, "sampling_ratio": choice([0, 0, 1, 2])}
    attributes["mode"] = (
        "max" if attributes["sampling_ratio"] == 1 else choice(["avg", "avg", "max"])
    )
    return Call("RoiAlign", choice([10, 16]), [x, boxes, ints(which)], attributes, given=[0, 1, 2])


def suppression() -> Call:
    """Whole coordinates and few scores, so that boxes touch, coincide and tie."""
    images, classes, count = between(1, 2), between(1, 3), between(1, 40)
    boxes, scores = (
        abs(3 * normal(images, count, 4)).round(),
        (2 * normal(images, classes, count)).round(),
    )
    thresholds = [
        np.array([choice([0, 0.25, 0.5, 1])], "f4"),
        maybe(np.array([choice([0, 9])], "f4")),
    ]
    inputs = [boxes, scores, ints([choice([0, 3, 1 << 62, 1 << 62])]), *thresholds]
    attributes = {"center_point_box": between(0, 1)}
    return Call("NonMaxSuppression", 11, inputs, attributes, given=range(between(2, 5)))


def elimination() -> Call:
    size = between(1, 6)
    x = normal(3, size, size)
    if choice([True, False]):
        return Call("com.microsoft.Inverse", 1, [x + 4 * np.eye(size, dtype="f4")[::-1]])
    x[0, :, size // 2] = 0
    return Call("Det", 11, [x])


def antialiased_resizing() -> Call:
    channels = choice([3, 9])
    x = normal(1, channels, *several(2, 5, 40))
    attributes: dict[str, Any] = {"mode": choice(["linear", "cubic"]), "antialias": 1}
    attributes |= {"exclude_outside": between(0, 1), "cubic_coeff_a": choice([-0.5, -0.75])}
    frames = ["half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners"]
    attributes["coordinate_transformation_mode"] = choice(frames)
    if choice([True, False]):
        return Call(
            "Resize", 19, [x, None, None, ints([1, channels, *several(2, 2, 12)])], attributes
        )
    scales = np.array([1, 1, choice([0.4, 0.5, 0.75]), choice([0.25, 0.6, 1.5])], np.float32)
    return Call("Resize", 19, [x, None, scales], attributes)


def folding() -> Call:
    rank = between(1, 3)
    image, block, pads = several(rank, 5, 7), several(rank, 1, 3), several(2 * rank, 0, 2)
    # ONNX Runtime dilates as the reference does only in two dimensions.
    strides, dilations = several(rank, 1, 3), several(rank, 1, 2 if rank == 2 else 1)
    room = np.add(image, pads[:rank]) + pads[rank:] - (np.subtract(block, 1) * dilations + 1)
    x = normal(2, 3 * int(np.prod(block)), int(np.prod(room // strides + 1)))
    attributes = {"strides": strides, "pads": pads, "dilations": dilations}
    return Call("Col2Im", 18, [x, ints(image), ints(block)], attributes)


def rearranging() -> Call:
    x = normal(*several(4, 3, 6))
    time = between(0, 1)
    lengths = ints(several(x.shape[1 - time], 1, x.shape[time]))
    places = ints(random.sample(range(4 * x.size), x.size)).reshape(x.shape)
    return choice(
        [
            Call(
                "ReverseSequence",
                10,
                [x, lengths],
                {"time_axis": time, "batch_axis": 1 - time},
                given=[0, 1],
            ),
            Call(
                "MaxUnpool",
                11,
                [x, places],
                {"kernel_shape": [2, 2], "strides": [2, 2]},
                given=[0, 1],
            ),
            Call("CenterCropPad", 18, [x, ints(several(2, 1, 9))], {"axes": [-1, 1]}),
            Call("Crop", 7, [x], {"border": several(4, 0, 1)}),
        ]
    )


def retired() -> Call:
    """Operators that were experiments in the first opsets, and that published models still have."""
    x, both = normal(2, 3, 4, 5), {"alpha": 0.7, "beta": 1.3}
    return choice(
        [
            Call(choice(["Affine", "ScaledTanh", "ParametricSoftplus"]), 7, [x], both),
            Call("ImageScaler", 7, [x], {"scale": 0.3, "bias": [1.0, -2.0, 3.0]}),
            Call("Scale", 7, [x], {"scale": 0.3}),
            Call("DynamicSlice", 7, [x, ints([1, -3]), ints([3, 9]), ints([1, 3])]),
            Call("GlobalLpPool", 7, [x], {"p": between(1, 3)}),
        ]
    )


def early_normalization() -> Call:
    flags = {"across_channels": between(0, 1), "normalize_variance": between(0, 1)}
    return Call("MeanVarianceNormalization", 7, [3 * normal(2, 3, 4, 5) + 1], flags)


def audio_tables() -> Call:
    if choice([True, False]):
        window = choice(["HannWindow", "HammingWindow", "BlackmanWindow"])
        return Call(window, 17, [ints(between(2, 400))], {"periodic": between(0, 1)})
    sizes = [ints(choice([23, 40, 80])), ints(choice([400, 512, 1024])), ints(16000)]
    edges = [np.array(hertz, np.float32) for hertz in (choice([0, 20, 125]), choice([7600, 8000]))]
    return Call("MelWeightMatrix", 17, [*sizes, *edges])


def training() -> Call:
    x = normal(3, 4, *several(between(0, 2), 1, 3))
    if choice([True, False, False]):
        inputs = [x, normal(4), normal(4), normal(4), abs(normal(4))]
        return Call("BatchNormalization", 15, inputs, {"training_mode": 1, "momentum": 0.8}, 3)
    labels = ints(several(x.size // 4, 0, 3)).reshape(3, *x.shape[2:])
    attributes: dict[str, Any] = {"reduction": choice(["none", "sum", "mean"])}
    if choice([True, False]):
        attributes["ignore_index"] = labels.flat[0] = choice([-100, 2])
    inputs = [x, labels, abs(normal(4))][: between(2, 3)]
    return Call("SoftmaxCrossEntropyLoss", 13, inputs, attributes, between(1, 2), given=[0, 1])


if __name__ == "__main__":
    main(
        seeded([grid_sampling, antialiased_resizing], 24)
        + seeded([regions, suppression, rearranging, retired, training, audio_tables], 12)
        + seeded([affine_grid, elimination, deformable_convolution, folding], 6)
        + seeded([early_normalization], 8),
        __doc__,
    )
