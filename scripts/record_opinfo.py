"""Records the `opinfo` suite: the ATen calls that PyTorch's OpInfo samples make.

usage: python scripts/record_opinfo.py      (needs expecttest, which PyTorch's test package imports)

The suite is shipped as a trace, so that listing it needs no torch. A floating-point tensor keeps its sample's
values only if drawn ones would leave the operator's domain.
"""

import sys
import warnings
from collections import defaultdict
from contextlib import suppress
from itertools import islice

import torch
from msgspec import structs
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._python_dispatch import TorchDispatchMode

from opgauge.cases.sources import SUITES
from opgauge.judge.checks import Checker, Wrong
from opgauge.judge.inputs.inputs import Inputs
from opgauge.judge.reference.reference import make_reference
from opgauge.ops import find_operator
from opgauge.records.argument_text import parse_arguments
from opgauge.records.arguments import DTYPES, Arguments, Constant, TensorSpec
from opgauge.records.errors import Unjudgeable

SAMPLES_TRIED = 40
CASES_KEPT = 6
MOST_ELEMENTS = 2000
SEEDS = range(3)
# Factorisations have many right answers, and the rest return memory that nothing wrote or are autograd's own.
LEFT_OUT = ("svd", "eig", "qr", "lu", "ldl", "lstsq", "geqrf", "empty", "resize", "set_", "detach", "lift", "alias")
LEFT_OUT += ("sparse", "unique", "median", "mode", "kthvalue", "cummax", "cummin", "slogdet", "_det", "solve", "ctc")


class Recorder(TorchDispatchMode):
    def __init__(self, calls):
        super().__init__()
        self.calls = calls

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "aten" and not is_left_out(func.overloadpacket.__name__):
            with suppress(ValueError, KeyError):
                keyword = {name: describe(value) for name, value in (kwargs or {}).items()}
                self.calls[str(func)].append(Arguments(describe(args), keyword))
        return func(*args, **(kwargs or {}))


def is_left_out(name):
    return any(word in name.split("_") or (len(word) > 2 and word in name) for word in LEFT_OUT)


def describe(value):
    match value:
        case torch.Tensor():
            if value.layout is not torch.strided or value.is_complex() or value.numel() > MOST_ELEMENTS:
                raise ValueError("not a small, dense, real tensor")
            digits = value.flatten().numpy().astype(str) if value.dtype is torch.float32 else value.flatten().tolist()
            values = tuple(map(float if value.is_floating_point() else int, digits))
            return TensorSpec(tuple(value.shape), describe(value.dtype), value.stride(), values=values)
        case list() | tuple():
            return [describe(item) for item in value]
        case torch.dtype():
            return DTYPES[str(value).removeprefix("torch.")]
        case torch.layout() | torch.memory_format():
            return Constant(str(value).removeprefix("torch."))
        case torch.device():
            return "cuda"
        case None | bool() | int() | float() | str():
            return value
    raise ValueError(f"{type(value)} has no text")


def versions(arguments):
    """With drawn values where those can do, and then as sampled."""

    def drawn(value):
        is_data = isinstance(value, TensorSpec) and value.dtype.is_float
        return structs.replace(value, values=None) if is_data else sampled(value)

    def sampled(value):
        return structs.replace(value, stride=None) if isinstance(value, TensorSpec) else value

    return dict.fromkeys(str(arguments.map(change)) for change in (drawn, sampled))


def can_be_judged(op, text):
    """The baseline meets the bound, and drawn values give a finite answer."""
    try:
        arguments = parse_arguments(text)
        is_drawn = any(spec.values is None for spec in arguments.tensors())
        for seed in SEEDS:
            operator = find_operator(op, arguments, "cpu")
            reference = make_reference(operator, Inputs(operator, seed, torch.device("cpu")))
            Checker(reference, strict=True).check(reference.baseline)
            if is_drawn and not all(target.oracle.isfinite().all() for target in reference.outputs.values()):
                return False
    except (Unjudgeable, Wrong, ValueError):
        return False
    return True


def main():
    warnings.simplefilter("ignore")
    calls = defaultdict(list)
    for info in op_db:
        dtypes = [each for each in (torch.float32, torch.int64, torch.bool) if info.supports_dtype(each, "cpu")]
        for sample in islice(info.sample_inputs("cpu", dtypes[0]) if dtypes else (), SAMPLES_TRIED):
            for function in filter(None, (info.op, info.inplace_variant)):
                first = sample.input.clone() if isinstance(sample.input, torch.Tensor) else sample.input
                with suppress(Exception), Recorder(calls):
                    function(first, *sample.args, **sample.kwargs)

    lines = [
        f"Calls made by the OpInfo samples of PyTorch {torch.__version__.split('+')[0]} (BSD-3-Clause). See NOTICE."
    ]
    for op, recorded in sorted(calls.items()):
        distinct = list({next(iter(versions(each))): each for each in recorded}.values())
        # Evenly through the samples, which tend to go from the plain to the unusual.
        spread = distinct[:: max(len(distinct) // (2 * CASES_KEPT), 1)]
        texts = (next((text for text in versions(each) if can_be_judged(op, text)), None) for each in spread)
        usable = list(filter(None, texts))
        kept = usable[:: -(-len(usable) // CASES_KEPT) or 1]
        lines += [f"Operator: {op}", *(f"cnt: 1, {text}" for text in kept)] if kept else []
        if not kept:
            print(f"no usable sample: {op}", file=sys.stderr)
    (SUITES["opinfo"] / "OpInfo.txt").write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main()
