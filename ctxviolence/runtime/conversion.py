"""Converting a network from torch to OpenVINO. This runs in a subprocess."""

import logging
import pkgutil
import warnings
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ctxviolence.runtime import NetworkSpec
from ctxviolence.runtime.openvino import ov
from ctxviolence.support.arrays import Array


def convert_network(spec: NetworkSpec, output_path: Path) -> None:
    module = pkgutil.resolve_name(spec.builder)(*spec.arguments).eval()
    examples = []
    shapes = []
    dynamic_shapes = torch.export.ShapesCollection()
    for input_spec in spec.inputs:
        axes = input_spec.dynamic_axes
        example = torch.from_numpy(np.zeros(input_spec.shape, input_spec.dtype))
        examples.append(example)
        sizes = [-1 if axis in axes else size for axis, size in enumerate(input_spec.shape)]
        shapes.append(ov.PartialShape(sizes))
        dynamic_shapes[example] = dict.fromkeys(axes, torch.export.Dim.DYNAMIC)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        program = torch.export.export(module, tuple(examples), dynamic_shapes=dynamic_shapes)
        model = ov.convert_model(program, input=shapes)
        if spec.int8_calibration:
            calibration_inputs = pkgutil.resolve_name(spec.int8_calibration)(*spec.arguments)
            model = _quantize_model(model, calibration_inputs)
    ov.save_model(model, output_path, compress_to_fp16=False)


def _quantize_model(model: Any, calibration_inputs: list[Array]) -> Any:
    """Quantize `model` to int8, with the activation ranges that `calibration_inputs` produce."""
    logging.disable(logging.WARNING)  # importing NNCF makes torch warn that there is no CUDA
    import nncf

    # The first convolution has too few channels to gain speed, and would quantize the input itself.
    first = next(op for op in model.get_ordered_ops() if op.get_type_name() == "Convolution")
    with redirect_stdout(StringIO()):  # suppresses its progress bars
        return nncf.quantize(
            model,
            nncf.Dataset(calibration_inputs),
            subset_size=len(calibration_inputs),
            preset=nncf.QuantizationPreset.MIXED,
            ignored_scope=nncf.IgnoredScope(names=[first.get_friendly_name()]),
            # With full 8-bit weights, sums overflow on CPUs that have no VNNI instructions.
            advanced_parameters=nncf.AdvancedQuantizationParameters(
                overflow_fix=nncf.OverflowFix.ENABLE
            ),
        )
