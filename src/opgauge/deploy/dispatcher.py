"""Installs kernels for ATen's operators in PyTorch's dispatcher."""

import warnings
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from operator import attrgetter
from typing import Any

import torch

from opgauge.deploy.call_key import call_key
from opgauge.deploy.gate import Gate, gate_library
from opgauge.deploy.router import NOT_WON, Counts, Installed, Router
from opgauge.records.argument_text import parse_arguments

# An operator's kernel for every call, or the kernel for each case by its arguments.
Assignment = Installed | Mapping[str, Installed]


class Routers:
    """A router for each operator. They must be made while no others are installed, since they keep ATen's kernels."""

    def __init__(self, assigned: Mapping[str, Assignment], device: str) -> None:
        self._device = device
        self._cases = {
            op: [(parse_arguments(args), kernel) for args, kernel in each.items()]
            for op, each in assigned.items()
            if not isinstance(each, Installed)
        }
        self.by_op: dict[str, Router] = {}
        for op, each in assigned.items():
            function, cases = aten_function(op), self._cases.get(op, [])
            keyed = {call_key(function, case.positional, case.keyword): kernel for case, kernel in cases}
            self.by_op[op] = Router(function, device.upper(), each if isinstance(each, Installed) else keyed)
        self._gates: dict[str, Gate] = {}

    @property
    def counts(self) -> dict[str, Counts]:
        passed = {op: gate.passed for op, gate in self._gates.items()}
        return {op: router.counts + Counter({NOT_WON: passed.get(op, 0)}) for op, router in self.by_op.items()}

    @contextmanager
    def installed(self) -> Iterator[None]:
        gates = gate_library() if self._cases else None
        with ExitStack() as stack, warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            library = torch.library.Library("aten", "IMPL")
            stack.callback(library._destroy)
            for op, router in self.by_op.items():
                if gates and op in self._cases:
                    self._gates[op] = Gate(gates, router.function, self._device)
                    stack.callback(self._close_gate, op)
                library.impl(router.function, router, self._device.upper(), with_keyset=True)
                if op in self._gates:
                    self._gates[op].open(case for case, _ in self._cases[op])
            removal = stack.pop_all()
        with removal:
            yield

    def _close_gate(self, op: str) -> None:
        self.by_op[op].counts += Counter({NOT_WON: self._gates[op].passed})
        self._gates.pop(op).close()


def aten_names() -> list[str]:
    """As cases give them, without those that write to an `out` argument."""
    names = (each.partition("::") for each in torch._C._dispatch_get_all_op_names())
    parts = (name.partition(".") for namespace, _, name in names if namespace == "aten")
    return [f"aten.{packet}.{overload or 'default'}" for packet, _, overload in parts if not overload.endswith("out")]


def aten_function(op: str) -> Any:
    return attrgetter(op)(torch.ops)


def loses_its_gradient(op: str, device: str) -> bool:
    """Whether PyTorch differentiates the operator through its parts, which a kernel for it would replace."""
    has_kernel, keys = aten_function(op).has_kernel_for_dispatch_key, torch._C.DispatchKey
    return bool(has_kernel(keys.CompositeImplicitAutograd) and not has_kernel(getattr(keys, device.upper())))
