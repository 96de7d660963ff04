"""Runs the built-in peers."""

import importlib
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from opgauge.kernels.loaders.loaded import LoadedKernel
from opgauge.ops.operator import Function, Operator
from opgauge.records.errors import Unjudgeable
from opgauge.records.kernel import Kernel


class PeerKernel(LoadedKernel):
    """A built-in peer. It has nothing to load until it is given an operator."""

    def __init__(self, kernel: Kernel, scratch: Path) -> None:
        self._name = kernel.name

    def require(self, op: str) -> None:
        if self._name == "flag_gems":
            _gems_function(op)

    def function_for(self, operator: Operator) -> Function:
        match self._name:
            case "aten" if operator.is_stock:
                return operator.baseline
            case "compile" if operator.chain is not None:
                return operator.chain.compiled(_compiled_chain)
            case "compile" if operator.is_stock and operator.is_pytorch:
                return _compiled(operator.baseline)
            case "flag_gems":
                return _gems_function(operator.name)
            case name if name in operator.peers:
                return operator.peers[name]
        raise Unjudgeable(f"--kernels {self._name} has no implementation of this case on this device")


def _compiled(baseline: Function) -> Function:
    """torch.compile of one operator, for the shapes of its first call. It declines what Dynamo cannot trace."""
    from torch._dynamo import exc
    from torch._inductor import config

    def call(*args: Any, **kwargs: Any) -> Any:
        return baseline(*args, **kwargs)

    # Dynamo keeps at most eight versions of one piece of code, so each case gets its own.
    call.__code__ = call.__code__.replace()
    # The workers compile side by side already, and a pool for each would take the cores from a timed call.
    config.compile_threads = 1
    function = torch.compile(call, fullgraph=True, dynamic=False)

    def kernel(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except exc.Unsupported as error:
            raise NotImplementedError(f"torch.compile cannot trace it: {str(error).splitlines()[0]}") from None

    return kernel


def _compiled_chain(reference: Function) -> Function:
    """torch.compile of a definition's reference, as its user would call it: with graph breaks where it needs them."""
    from torch._dynamo import config as dynamo
    from torch._inductor import config

    config.compile_threads = 1
    # Past these limits, a later case would quietly run eagerly.
    dynamo.recompile_limit = dynamo.accumulated_recompile_limit = 2**20
    return torch.compile(reference, dynamic=False)


def _gems_function(op: str) -> Function:
    """It is called directly, so the baseline stays ATen's, and so does any operator that it calls in turn."""
    if (function := _gems_functions().get(op.removeprefix("aten.").removesuffix(".default"))) is None:
        raise Unjudgeable(f"FlagGems has no {op}")
    return function


@cache
def _gems_functions() -> dict[str, Function]:
    """Those that FlagGems would put in PyTorch's dispatcher."""
    functions: dict[str, Function] = {}

    def note(name: str, function: Function, *_: object, **__: object) -> None:
        functions[name.removesuffix(".default")] = function

    importlib.import_module("flag_gems").enable(lib=SimpleNamespace(impl=note))
    return functions
