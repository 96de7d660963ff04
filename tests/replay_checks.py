"""Checks that each library kernel gives the same bits when it is replayed on new tensors as when it runs.

usage: python tests/replay_checks.py cpu|cuda CASES...

It prints each operator that was replayed. On a CPU, Triton's interpreter stands in for the launcher.
"""

import ctypes
import sys
from collections import Counter
from types import SimpleNamespace
from unittest import mock

import torch
from fused_checks import kernel_of
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves
from triton.runtime.interpreter import InterpretedFunction

import opgauge
from opgauge.judge.reference.setup import reference_for
from opgauge.kernels.directory import LIBRARY
from opgauge.library._common import launch, replay
from opgauge.records.job import Job, Settings
from opgauge.records.kernel import Kernel
from opgauge.runtimes import open_runtime

# These are a launch's grid, stream, function, metadata and hooks.
HEAD = 9
REPLAYED_CASES = {"cpu": 2, "cuda": 3}


def launch_in_the_interpreter():
    interpret = InterpretedFunction.run

    def at_address(dtype, value):
        if not isinstance(dtype, torch.dtype):
            return tuple(map(at_address, dtype, value)) if type(value) is tuple else value
        if not value:
            return torch.empty(0, dtype=dtype)
        return torch.frombuffer((ctypes.c_char * dtype.itemsize).from_address(value), dtype=dtype)

    def dtypes_of(value):
        is_tensor = isinstance(value, torch.Tensor)
        return value.dtype if is_tensor else tuple(map(dtypes_of, value)) if type(value) is tuple else None

    def compiled(kernel, *arguments, **options):
        interpret(kernel, *arguments, **options)
        dtypes = dtypes_of(arguments)

        def run(*given):
            # A real launch calls no operator.
            with _disable_current_modes():
                interpret(kernel, *at_address(dtypes, given[HEAD:]), **options)

        return SimpleNamespace(run=run, function=None, packed_metadata=None)

    InterpretedFunction.run = compiled
    # A deployed kernel has its own copies of the library's modules, so these stand in for what they ask of PyTorch.
    guards = torch._C._dynamo.guards
    replay.allocate_directly = guards._empty_strided_cuda = guards._empty_strided_cpu
    torch.Tensor.is_cuda = property(lambda _: sys._getframe(1).f_code.co_name == "current_place")
    torch._C._cuda_getDevice, torch._C._cuda_getCurrentRawStream = lambda: -1, lambda _: 0


def outcome(kernel, call):
    """Gives the layout and the values of each result and each argument."""
    results = kernel(*call.positional, **call.keyword)
    # As in ATen, a bag's other results may have elements that nothing writes.
    leaves = tree_leaves((results[0] if kernel.__name__.startswith("_embedding_bag") else results, call.positional))
    return [(each.shape, each.stride(), each.dtype, each.tolist()) for each in leaves if torch.is_tensor(each)]


def is_replayed(case, runtime):
    name = case.op.removeprefix("aten.").removesuffix(".default").replace(".", "__")
    if not (LIBRARY / name / f"{name}_implementation_triton.py").exists():
        return False
    jobs = (Job(case=case, kernel=Kernel(name="aten"), settings=Settings(seed=seed, timing=False)) for seed in (0, 1))
    kernel, (old, new) = kernel_of(name), (reference_for(job, runtime)[0] for job in jobs)
    counting = mock.patch.object(launch.Launch, "__call__", autospec=True, side_effect=launch.Launch.__call__)
    with mock.patch.object(replay, "has_hooks", lambda: True), counting as when_run:
        expected = outcome(kernel, new.inputs.copy())
    # They are kept, so that the last call cannot get their addresses.
    earlier = [(call, kernel(*call.positional, **call.keyword)) for call in (old.inputs.copy(), old.inputs.copy())]
    with counting as when_replayed:
        assert repr(outcome(kernel, new.inputs.copy())) == repr(expected), case
    del earlier
    return when_run.called and not when_replayed.called


if __name__ == "__main__":
    device, *sources = sys.argv[1:]
    if device == "cpu":
        launch_in_the_interpreter()
    runtime, cases, replayed = open_runtime(device), opgauge.load_cases(*sources), Counter()
    for case in sorted((each for each in cases if 0 < each.nbytes < 2**21), key=lambda each: each.nbytes):
        if replayed[case.op] < REPLAYED_CASES[device] and is_replayed(case, runtime):
            replayed[case.op] += 1
    print(*+replayed, sep="\n")
