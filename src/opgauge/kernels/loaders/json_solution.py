"""Loads a solution of flashinfer-bench or SOL-ExecBench, and calls it in the style that it asks for."""

import sys
from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path, PurePath
from typing import Any

import torch

from opgauge.kernels.json_solutions import spec_of
from opgauge.kernels.loaders.cpp import own_extension_folder
from opgauge.kernels.loaders.loaded import LoadedKernel
from opgauge.kernels.loaders.private_imports import PrivateImports
from opgauge.kernels.loaders.solution_builds import built_function
from opgauge.kernels.loaders.solution_needs import missing_here, needs_gpu
from opgauge.kernels.snapshot import write_snapshot
from opgauge.ops.operator import Function, Operator
from opgauge.records.errors import UnmetNeed
from opgauge.records.kernel import Kernel

_NUMBERS = (bool, int, float)


class JsonSolution(LoadedKernel):
    """A solution's entry point. One that needs what this machine lacks is not loaded, and its jobs are skipped."""

    def __init__(self, kernel: Kernel, scratch: Path) -> None:
        assert kernel.snapshot is not None
        self._kernel, self._spec = kernel, spec_of(kernel.snapshot)
        self._imports: PrivateImports | None = None
        # Both are settled before its code runs, so that it cannot bring about a skip.
        self._missing, self._gpu = missing_here(kernel, self._spec), needs_gpu(kernel, self._spec)
        if self._missing is not None:
            return
        folder = write_snapshot(kernel, scratch)
        entry, sources = folder / kernel.snapshot.entry, folder / PurePath(kernel.snapshot.entry).parts[0]
        try:
            if kernel.is_compiled:
                self._function = built_function(kernel, self._spec, sources)
            else:
                self._function = self._imported(entry, sources)
        except BaseException:
            self.unload()
            raise

    def require(self, op: str) -> None:
        if self._missing is not None:
            raise UnmetNeed(f"the solution needs {self._missing}")

    def function_for(self, operator: Operator) -> Function:
        assert operator.chain is not None
        function, device, outputs = self._function, torch.device(operator.chain.device), operator.chain.outputs
        if device.type != "cuda" and self._gpu:
            raise UnmetNeed(f"the solution needs {self._gpu}")
        dtypes = {name: getattr(torch, each.dtype.torch_name) for name, each in outputs.items()}
        if not self._spec.destination_passing_style:
            returning = returning_outputs(function, dtypes)
            return lambda *inputs, **named: returning(*_by_position(operator, inputs, named))
        if not outputs:
            raise UnmetNeed("the solution takes its outputs as arguments, but the definition does not declare them")
        operator.chain.confirm_outputs()
        layouts = [(each.shape, dtypes[name]) for name, each in outputs.items()]

        def kernel(*inputs: Any, **named: Any) -> list[torch.Tensor]:
            # The judge poisons what is allocated during a call, so an element that is left unwritten shows.
            results = [torch.empty(shape, dtype=dtype, device=device) for shape, dtype in layouts]
            function(*_by_position(operator, inputs, named), *results)
            return results

        return kernel

    def unload(self) -> None:
        if self._imports is not None:
            self._imports.close()

    def _imported(self, entry: Path, sources: Path) -> Function:
        self._imports = PrivateImports(sources.parent, entry, PurePath())
        if sources not in entry.parents[:2]:
            sys.path.append(str(sources))
        with own_extension_folder(self._kernel) if self._kernel.runs_a_compiler else nullcontext():
            module = self._imports.run_entry()
        if not callable(function := getattr(module, self._kernel.function, None)):
            raise AttributeError(f"{entry.name} defines no function named {self._kernel.function}")
        return function  # type: ignore[no-any-return]


def returning_outputs(function: Function, dtypes: Mapping[str, torch.dtype]) -> Function:
    """Makes a reference or a solution return tensors in the order of `dtypes`. It may name them, or give numbers."""

    def wrapped(*inputs: Any, **named: Any) -> Any:
        returned = function(*inputs, **named)
        if isinstance(returned, dict) and dtypes and returned.keys() >= dtypes.keys():
            returned = [returned[name] for name in dtypes]
        outputs = returned if isinstance(returned, list | tuple) else [returned]
        if len(outputs) != len(dtypes) or not any(type(each) in _NUMBERS for each in outputs):
            return returned
        device = next((each.device for each in inputs if isinstance(each, torch.Tensor)), None)
        return [
            torch.tensor(each, dtype=dtype, device=device) if type(each) in _NUMBERS else each
            for each, dtype in zip(outputs, dtypes.values(), strict=True)
        ]

    return wrapped


def _by_position(operator: Operator, inputs: tuple[Any, ...], named: dict[str, Any]) -> tuple[Any, ...]:
    """A solution's parameters need not have the reference's names."""
    return (*inputs, *(named[name] for name in operator.parameters if name in named)) if named else inputs
