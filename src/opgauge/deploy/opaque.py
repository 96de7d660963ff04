"""Makes a definition's kernel into two custom operators, forward and backward, that a compiler need not look into.

A kernel's backward pass is whatever autograd has recorded for it, and a compiled graph has no autograd. So the forward
operator records it privately, and the backward operator replays that record. The compiler, and CUDA graphs, must own
every tensor that lives from one to the other. So the tensors that the kernel saves are taken out of the record,
returned as extra outputs, and put back for the backward pass.

That takes the host hundreds of microseconds. For a library kernel, each operator is therefore recorded whole, and from
then on only allocates and launches, as Inductor's own code does.
"""

import hashlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge, saved_tensors_hooks
from torch.utils._pytree import tree_leaves

from opgauge.definitions.calling import as_activation
from opgauge.deploy.fused import FusedCall, with_strides

_Key = torch._C.DispatchKey
_library = torch.library.Library("opgauge", "FRAGMENT")
_calls: dict[str, "OpaqueCall"] = {}


class _Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, tensor: Tensor) -> "_Layout":
        return cls(tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.device)

    def empty(self) -> Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=self.device)


@dataclass
class _Slot:
    """The place of one saved tensor in a record. It is empty while the compiled graph holds that tensor."""

    tensor: Tensor | None
    layout: _Layout


class _Record(NamedTuple):
    """Autograd's graph of one forward call."""

    inputs: list[GradientEdge]
    outputs: list[GradientEdge | None]
    slots: list[_Slot]


class OpaqueCall:
    """A fused call that can be traced. Making it raises NotImplementedError for a kernel that cannot be made so."""

    def __init__(self, fused: FusedCall, digest: str) -> None:
        self.fused = fused
        self.differentiated = [at for at, each in enumerate(fused.call.tensors) if each.requires_grad]
        self._strides = [None if at in fused.written else each.stride() for at, each in enumerate(fused.call.tensors)]
        self._output_orders = [each.dim_order() for each in fused.outputs]
        # For each saved tensor: its position among the inputs and outputs if it is one of them, and else its layout.
        self.saved: list[int | _Layout] = []
        # The inputs whose gradients the backward operator gives, and the order of each one's dimensions in memory.
        self.computed = self.differentiated
        self.orders: list[tuple[int, ...]] = []
        # Any other input's gradient is the one at this position among the outputs' gradients and the computed ones.
        self.shared: dict[int, int] = {}
        # By the address of a call's token, which is an extra output that names the call.
        self._records: dict[int, _Record] = {}
        # The newest on each device and on each stream, since autograd runs a record where it was made.
        self._latest: dict[object, _Record] = {}
        self._has_run = False
        replayed = fused.kernel.replayed or (lambda function: function)
        self._forward_once_recorded, self.backward = replayed(self._forward), replayed(self._backward)
        # Whether the forward pass comes down to allocations and launches.
        self.is_replayed = False
        if self.differentiated or fused.kernel.replayed:
            with fused.trying() as call:
                if self.differentiated:
                    self._find_what_is_saved(call.tensors)
                self.is_replayed = bool(fused.kernel.replayed) and self._comes_to_replay(call.tensors)
        # This is in the operators' names, so that a cached graph is never run with another kernel.
        described = digest, fused.case.id, fused.written, self.saved, self.orders, self.shared
        self._key = f"{fused.case.op}_{hashlib.sha256(repr(described).encode()).hexdigest()[:12]}".lstrip("0123456789")
        tensors = range(len(fused.call.tensors))
        parameters = ", ".join(f"Tensor(a{at}!) t{at}" if at in fused.written else f"Tensor t{at}" for at in tensors)
        extras = len(self._extras) + 1 if self.differentiated else 0
        self.forward_operator = _operator(self._key, "forward", parameters, len(fused.outputs) + extras)
        parameters = "Tensor[] gradients, Tensor[] saved, SymInt[] sizes"
        self.backward_operator = self.differentiated and _operator(self._key, "backward", parameters, len(self.orders))

    def register(self) -> None:
        """Makes this the call that its key names. It stays so, since a backward pass may come after `disable`."""
        _calls[self._key] = self

    def __call__(self, *tensors: Tensor) -> Sequence[Tensor]:
        if not self.differentiated:
            return tree_leaves(self.forward_operator(*tensors))
        return _Differentiable.apply(self, *tensors)  # type: ignore[no-untyped-call, no-any-return]

    @property
    def saved_places(self) -> list[int]:
        """Where the backward operator's saved tensors are among the forward operator's inputs and results."""
        extras = itertools.count(len(self._strides) + len(self.fused.outputs))
        return [*(at if isinstance(at, int) else next(extras) for at in self.saved), next(extras)]

    @property
    def gradient_places(self) -> list[int]:
        """Where each input's gradient is among the outputs' gradients and the computed ones. It is -1 for none."""
        places = dict(zip(self.computed, itertools.count(len(self.fused.outputs)))) | self.shared
        return [places.get(at, -1) for at in range(len(self._strides))]

    @property
    def _extras(self) -> list[_Layout]:
        return [each for each in self.saved if isinstance(each, _Layout)]

    def fake_forward(self, *tensors: Tensor) -> list[Tensor]:
        """The reference gives sizes that are as dynamic as the inputs'."""
        with torch.no_grad():
            outputs = self.fused.reference(self.fused.call.with_tensors(tensors))
        pairs = zip(outputs, self._output_orders, strict=True)
        results = [torch.empty_permuted(own.shape, order, dtype=own.dtype, device=own.device) for own, order in pairs]
        return (
            [*results, *map(_Layout.empty, self._extras), results[0].new_empty(1)] if self.differentiated else results
        )

    def fake_backward(self, gradients: list[Tensor], saved: list[Tensor], sizes: list[int]) -> list[Tensor]:
        return self._empty_gradients(sizes, saved[-1].device)

    def forward(self, *tensors: Tensor) -> Sequence[Tensor]:
        """Gives the outputs. If there is a backward pass, the other saved tensors and the token follow."""
        self._has_run = False
        results: Sequence[Tensor] = self._forward_once_recorded(*tensors)
        if not self._has_run:
            self.fused.counts[self.fused.kernel.name, ""] += 1
        return results

    def _forward(self, *tensors: Tensor) -> Sequence[Tensor]:
        self._has_run = True
        # Some versions of Inductor choose the layouts for an operator that writes to its inputs, whatever it asks for.
        tensors = tuple(
            own if strides is None else with_strides(own, strides)
            for own, strides in zip(tensors, self._strides, strict=True)
        )
        if not self.differentiated:
            return _unshared(list(map(_compact, self.fused(*tensors))), tensors)
        outputs, record = self._recorded(tensors)
        extras = []
        for at, place in enumerate(self.saved):
            slot = record.slots[at] if at < len(record.slots) else None
            fits = slot is not None and self._place_of(slot, [*tensors, *outputs]) == place
            if isinstance(place, _Layout):
                extras.append(_compact(slot.tensor) if slot and fits else place.empty())
            if slot and fits:
                slot.tensor = None
        for slot in record.slots:
            # This call has saved something else than usual, as it does when the kernel declines.
            slot.tensor = None if slot.tensor is None else slot.tensor.clone()
        token = outputs[0].new_empty(1)
        self._records[token.data_ptr()] = self._latest[token.device] = self._latest[_stream_of(token)] = record
        return _unshared([*outputs, *extras, token], tensors)

    def _backward(self, gradients: Sequence[Tensor], saved: Sequence[Tensor], sizes: list[int]) -> Sequence[Tensor]:
        """Gives the computed gradients. `sizes` has all of their shapes, one after the other."""
        token = saved[-1]
        # A replayed forward pass leaves no record, and this pass may be the first to run after many of those.
        latest = self._latest.get(_stream_of(token)) or self._latest[token.device]
        record = self._records.pop(token.data_ptr(), latest)
        lent = [(slot, each) for slot, each in zip(record.slots, saved[:-1], strict=False) if slot.tensor is None]
        for slot, each in lent:
            slot.tensor = with_strides(each.reshape(slot.layout.shape), slot.layout.strides)
        try:
            found = _gradients(record, gradients)
        finally:
            for slot, _ in lent:
                slot.tensor = None
        blanks = self._empty_gradients(sizes, "meta")
        made = [
            torch.zeros_like(blank, device=token.device) if each is None else with_strides(each, blank.stride())
            for each, blank in zip(found, blanks, strict=True)
        ]
        return _unshared(made, [*gradients, *saved])

    def _empty_gradients(self, sizes: Sequence[int], device: torch.device | str) -> list[Tensor]:
        remaining = iter(sizes)
        shapes = [[next(remaining) for _ in order] for order in self.orders]
        dtypes = [self.fused.call.tensors[at].dtype for at in self.computed]
        described = zip(shapes, self.orders, dtypes, strict=True)
        return [torch.empty_permuted(shape, order, dtype=dtype, device=device) for shape, order, dtype in described]

    def _recorded(self, tensors: Sequence[Tensor]) -> tuple[list[Tensor], _Record]:
        slots: list[_Slot] = []

        def packed(tensor: Tensor) -> _Slot:
            slots.append(_Slot(tensor.detach(), _Layout.of(tensor)))
            return slots[-1]

        with _autograd_on(), saved_tensors_hooks(packed, lambda slot: slot.tensor):
            # `data` has a version counter of its own, so that the model's tensor does not seem written to.
            own = [
                as_activation(each.data) if at in self.differentiated else each.data for at, each in enumerate(tensors)
            ]
            inputs = [get_gradient_edge(own[at]) for at in self.computed]
            outputs = self.fused(*own)
            edges = [get_gradient_edge(each) if each.requires_grad else None for each in outputs]
            return [_compact(each.data) for each in outputs], _Record(inputs, edges, slots)

    def _place_of(self, slot: _Slot, known: Sequence[Tensor]) -> int | _Layout:
        tensor = slot.tensor
        assert tensor is not None
        for at, each in enumerate(known):
            if (each.data_ptr(), each.dtype, each.numel()) == (tensor.data_ptr(), tensor.dtype, tensor.numel()):
                is_same = (each.shape, each.stride()) == (tensor.shape, tensor.stride())
                if at not in self.fused.written and (is_same or (each.is_contiguous() and tensor.is_contiguous())):
                    return at
        return _Layout.of(torch.empty_like(tensor, device="meta"))._replace(device=tensor.device)

    def _comes_to_replay(self, tensors: list[Tensor]) -> bool:
        """A call is recorded the second time that it is made."""
        with torch.no_grad():
            for _ in range(3):
                self.forward(*tensors)
        self._records.clear()
        return not self._has_run

    def _find_what_is_saved(self, tensors: list[Tensor]) -> None:
        outputs, record = self._recorded(tensors)
        if any(isinstance(each, Tensor) for node in _nodes_of(record) for each in _attributes_of(node)):
            raise NotImplementedError("it keeps a tensor on its context, and a compiler needs `save_for_backward`")
        self.saved = [self._place_of(slot, [*tensors, *outputs]) for slot in record.slots]
        known = [torch.ones_like(each) for each in outputs]
        found, self.computed = _gradients(record, known), []
        for at, each in zip(self.differentiated, found, strict=True):
            gradient = tensors[at] if each is None else each
            # An operator would have to copy it. Another kernel might share a tensor only for some values.
            same = [place for place, other in enumerate(known) if gradient.is_set_to(other)]
            if same and self.fused.kernel.replayed:
                self.shared[at] = same[0]
            else:
                known.append(gradient)
                self.computed.append(at)
                self.orders.append(gradient.dim_order())


class _Differentiable(torch.autograd.Function):
    """Ties the two operators together. It runs only while a graph is traced."""

    @staticmethod
    def forward(context: Any, call: OpaqueCall, *tensors: Tensor) -> tuple[Tensor, ...]:
        results, count = tree_leaves(call.forward_operator(*tensors)), len(call.fused.outputs)
        context.save_for_backward(*([*tensors, *results][at] for at in call.saved_places))
        context.mark_non_differentiable(
            *(own for own, like in zip(results, call.fused.outputs, strict=False) if not like.requires_grad)
        )
        context.call, context.shapes = call, [tensors[at].shape for at in call.computed]
        return tuple(results[:count])

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        call, sizes = context.call, [size for shape in context.shapes for size in shape]
        found = tree_leaves(call.backward_operator(list(gradients), list(context.saved_tensors), sizes))
        return None, *([*gradients, *found, None][at] for at in call.gradient_places)


def _gradients(record: _Record, gradients: Sequence[Tensor]) -> Sequence[Tensor | None]:
    edges, given = zip(
        *((edge, each) for edge, each in zip(record.outputs, gradients, strict=True) if edge), strict=True
    )
    with _autograd_on(), torch._C._DisableAutocast(), torch.autograd.set_multithreading_enabled(False):
        return torch.autograd.grad(edges, record.inputs, given, retain_graph=True, allow_unused=True)


def _stream_of(tensor: Tensor) -> object:
    return torch.cuda.current_stream(tensor.device) if tensor.device.type == "cuda" else tensor.device


@contextmanager
def _autograd_on() -> Iterator[None]:
    """An operator's implementation normally runs below autograd."""
    allowing = torch._C._SetExcludeDispatchKeyGuard
    with allowing(_Key.AutogradFunctionality, False), allowing(_Key.ADInplaceOrView, False), torch.enable_grad():
        yield


def _nodes_of(record: _Record) -> set[Any]:
    found = set()
    waiting: list[Any] = [edge.node for edge in record.outputs if edge]
    while waiting:
        if (node := waiting.pop()) is not None and node not in found:
            found.add(node)
            waiting += [each for each, _ in node.next_functions]
    return found


def _attributes_of(node: object) -> list[object]:
    return tree_leaves(getattr(node, "__dict__", {}))


def _compact(tensor: Any) -> Any:
    """The tensor without gaps or overlaps, and with its dimensions in the same order."""
    return tensor if tensor.is_contiguous() or torch.ops.aten.is_non_overlapping_and_dense(tensor) else tensor.clone()


def _unshared(results: Sequence[Tensor], given: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """A compiler takes each result for a new buffer that starts at its own address, and may write over it."""
    taken, found = {each.untyped_storage().data_ptr() for each in given}, []
    for each in results:
        is_shared = each.storage_offset() or each.untyped_storage().data_ptr() in taken
        found.append(each.clone() if is_shared else each)
        taken.add(found[-1].untyped_storage().data_ptr())
    return tuple(found)


@cache
def _operator(key: str, way: str, parameters: str, results: int) -> Any:
    """The operator that runs one method of the call with this key. It stays defined, since cached graphs name it."""

    def method(name: str) -> Callable[..., Any]:
        def run(*args: Any) -> Any:
            found = getattr(_calls[key], name)(*args)
            return found[0] if results == 1 else tuple(found)

        return run

    name = f"{key}_{way}"
    _library.define(f"{name}({parameters}) -> ({', '.join(['Tensor'] * results)})", tags=torch.Tag.needs_exact_strides)
    _library.impl(name, method(way), "CompositeExplicitAutograd")
    torch.library.register_fake(f"opgauge::{name}", method(f"fake_{way}"), lib=_library)
    return getattr(torch.ops.opgauge, name).default
