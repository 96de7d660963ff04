"""This module works out the outputs of a package's call, which must exist before its first pass runs.

A manifest leaves some of that to its caller: which optional outputs are wanted, and the shape of a port that has no
`shape`. Here the caller is ONNX, so the baseline's outputs show it.
"""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import zip_longest
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from opgauge.kernels.webgpu.manifest import Manifest, Port
from opgauge.kernels.webgpu.planning import declared_shapes
from opgauge.kernels.webgpu.scope import Request, Tensor
from opgauge.ops.operator import Operator
from opgauge.wgsl._plan import Buffer, current_plan


class Outputs:
    """The outputs of a package, for calls of one operator with one set of shapes."""

    def __init__(self, manifest: Manifest, order: Sequence[str | None], operator: Operator) -> None:
        self._manifest, self._order, self._operator = manifest, order, operator
        self._shown: dict[bytes, list[Tensor | None]] = {}

    def of(self, request: Request, positional: Sequence[Any], keyword: Mapping[str, Any]) -> dict[str, Tensor]:
        """The ports that the call returns, for a request that has only its inputs so far."""
        ports = self._manifest.outputs
        dtypes = {name: self._dtype(port, request) for name, port in ports.items()}
        known = {}
        if any(port.optional or port.shape is None or not dtypes[name] for name, port in ports.items()):
            for at, (name, shown) in enumerate(zip_longest(self._order, self._baselines(positional, keyword))):
                if name and shown:
                    known[name] = Tensor(shown.shape, dtypes[name] or shown.dtype)
                elif shown:
                    raise NotImplementedError(f"the package has no port for output {at}")
        wanted = [name for name, port in ports.items() if name in known or not port.optional]
        if unknown := [
            name for name in wanted if name not in known and not (ports[name].shape is not None and dtypes[name])
        ]:
            raise NotImplementedError(f"the package needs the output `{unknown[0]}`, which the call does not ask for")
        declared = [name for name in wanted if ports[name].shape is not None]
        shapes = declared_shapes(self._manifest, replace(request, tensors=known | dict(request.tensors)), declared)
        return known | {name: Tensor(shape, dtypes[name] or known[name].dtype) for name, shape in shapes.items()}

    def _dtype(self, port: Port, request: Request) -> str | None:
        if len(allowed := self._manifest.dtypes_of(port)) == 1:
            return allowed[0]
        alike = (each.dtype for name, each in request.tensors.items() if self._manifest.ports[name].dtype == port.dtype)
        return next(alike, None)

    def _baselines(self, positional: Sequence[Any], keyword: Mapping[str, Any]) -> list[Tensor | None]:
        contents, digest = current_plan().contents, hashlib.blake2b(repr((positional, keyword)).encode())
        if any(port.shape is None for port in self._manifest.outputs.values()):
            # A shape may depend on the values, as NonZero's does.
            for buffer in filter(current_plan().owns, tree_leaves((positional, keyword))):
                digest.update(contents[buffer] or b"")

        def tensor(buffer: Buffer) -> torch.Tensor:
            memory, dtype = bytearray(contents[buffer] or b""), getattr(torch, buffer.dtype)
            return (torch.frombuffer(memory, dtype=dtype) if memory else torch.empty(0, dtype=dtype)).view(buffer.shape)

        if (key := digest.digest()) not in self._shown:
            # This work is not the kernel's, so the judge's watch should not see it.
            with _disable_current_modes():
                tensors, options = tree_map_only(Buffer, tensor, (positional, keyword))
                returned = self._operator.baseline(*tensors, **options)
            self._shown[key] = [
                None if each is None else Tensor(tuple(each.shape), str(each.dtype).removeprefix("torch."))
                for each in (returned if isinstance(returned, list | tuple) else [returned])
            ]
        return self._shown[key]
