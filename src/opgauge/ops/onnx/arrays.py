"""Conversions between tensors and numpy arrays, including the dtypes that numpy has only through ml_dtypes."""

from typing import Any

import numpy
import torch

from opgauge.records.arguments import DTYPES, Dtype

_WORDS = {1: torch.uint8, 2: torch.int16}


def numpy_dtype(dtype: Dtype) -> Any:
    # Importing onnx makes numpy know these names.
    import onnx  # noqa: F401

    return numpy.dtype(dtype.torch_name)


def is_exotic(dtype: Dtype) -> bool:
    """Whether numpy itself lacks this dtype, so that its values must cross as raw bits."""
    return dtype is Dtype.bf16 or dtype.torch_name.startswith("float8")


def to_array(tensor: torch.Tensor) -> Any:
    dtype = DTYPES[str(tensor.dtype).removeprefix("torch.")]
    if is_exotic(dtype):
        return tensor.cpu().view(_WORDS[dtype.itemsize]).numpy().view(numpy_dtype(dtype))
    return tensor.cpu().numpy()


def to_tensor(array: Any) -> torch.Tensor:
    array = numpy.require(array, requirements=["C", "W"])
    dtype = DTYPES[array.dtype.name]
    if is_exotic(dtype):
        return torch.from_numpy(array.view(f"i{dtype.itemsize}")).view(getattr(torch, dtype.torch_name))
    # numpy has two names for uint64, and PyTorch knows one.
    return torch.from_numpy(array.view(dtype.torch_name))
