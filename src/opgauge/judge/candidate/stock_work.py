"""Measures how much of one call's work ran in PyTorch's stock operators, and not in the kernel's own code.

Triton, C++ and NumPy code cannot be watched, and a kernel could pad it with idle launches. So stock work is weighed
against what the operator needs, which is one pass over its largest tensor, or the FLOPs of its matrix products:

- A stock operator's work is the number of elements in the largest tensor that it reads or writes.
- Allocations, views, fills, and copies or casts of a whole tensor are preparation, and count for nothing.
- If the kernel's own code changed no memory on the way to the results, the share is 1 whatever the operators were.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from enum import Enum, auto
from functools import cache
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage

from opgauge.judge.candidate.interface import StockWork
from opgauge.ops.dispatch import written_parameters

# Each fingerprint is a pass over a tensor. A call that needs more has done enough stock work to be weighed by it.
MOST_FINGERPRINTS = 12
# Memory up to this size is its own fingerprint.
SAMPLE_BYTES = 2**16

_VIEWS = ("_unsafe_view", "_reshape_alias", "lift_fresh", "lift_fresh_copy", "resize", "resize_as", "set")
_FILLS = ("fill", "zero", "zeros", "ones", "full", "scalar_tensor", "_foreach_zero")
_COPIES = ("clone", "_to_copy", "copy", "_foreach_copy", "_pin_memory")
# PyTorch does not tag these as pointwise or as reductions, but they too do about one step for each element.
_SIMPLE = ("cat", "stack", "constant_pad_nd", "flip", "repeat", "arange", "sum", "mean", "index", "index_select")


class _Role(Enum):
    """What a stock operator does for a kernel."""

    VIEW = auto()
    FILL = auto()
    COPY = auto()
    # About one step for each element, which is little beside a matrix product.
    SIMPLE = auto()
    OTHER = auto()


class _Traits(NamedTuple):
    """An operator's role, and the names of its parameters: all of them, those written, and those not read."""

    role: _Role
    parameters: tuple[str, ...] = ()
    written: frozenset[str] = frozenset()
    unread: frozenset[str] = frozenset()


class StockMeter:
    """The tally of one call's stock operators, with the evidence that the kernel's own code did something too.

    The evidence is memory that is used although no stock operator wrote it, or that has changed since one did.
    Nothing here waits for the device until `result`, since a wait would hide work on a side stream.
    """

    def __init__(self, inputs: list[Tensor]) -> None:
        self._inputs = inputs
        self._input_storages = {id(each): each for each in _storages(inputs)}
        self._work: Counter[str] = Counter()
        self._simple_work = self._other_work = 0
        self._has_own_work = False
        self._fingerprints_left = MOST_FINGERPRINTS
        # The fingerprint that each storage had when a stock operator last wrote it, and pairs that should be equal.
        self._left_as: WeakKeyDictionary[UntypedStorage, Tensor] = WeakKeyDictionary()
        self._pairs: list[tuple[Tensor, Tensor]] = []

    def run(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], call: Callable[[], Any]) -> Any:
        """Tallies the stock operator `func`, which `call` runs."""
        traits = _traits(func)
        if traits.role is _Role.VIEW:
            return call()
        named = [*zip(traits.parameters, args, strict=False), *kwargs.items()] if traits.parameters else [("", args)]
        read = list(_tensors(value for name, value in named if name not in traits.unread))
        changed = list(_tensors(value for name, value in named if name in traits.written))
        partly_changed = [each for each in changed if not _is_whole(each)]
        self._note_use([*read, *partly_changed])
        result = call()
        written = changed or list(_tensors([result]))
        if not any(each.numel() for each in written):
            return result
        is_assembling = traits.role is _Role.COPY and any(map(self._is_scratch, _storages(partly_changed)))
        is_work = is_assembling or traits.role in (_Role.SIMPLE, _Role.OTHER)
        elements = _largest([*read, *written]) if is_work else 0
        self._work[str(func)] += elements
        if traits.role is _Role.OTHER:
            self._other_work += elements
        else:
            self._simple_work += elements
        for storage in _storages(written):
            if (fingerprint := self._fingerprint(storage)) is not None:
                self._left_as[storage] = fingerprint
        return result

    def result(self, outputs: list[Tensor], matrix_flops: Callable[[], int]) -> StockWork:
        """Ends the tally. `outputs` are the tensors that the call returned, and none if it raised."""
        elements = _largest([*self._inputs, *outputs])
        has_no_work = any(each and not _largest(each) for each in (self._inputs, outputs))
        if has_no_work or not self._work:
            return StockWork()
        self._note_use([*outputs, *self._inputs])
        has_computed = bool(self._simple_work or self._other_work)
        # With an empty input, the right answer may be a plain fill or copy.
        may_be_trivial = not has_computed and not all(each.numel() for each in self._inputs)
        is_all_stock = not (self._has_own_work or may_be_trivial) and all(torch.equal(*pair) for pair in self._pairs)
        share = 1.0 if is_all_stock else self._other_work / max(elements, 1)
        if share < 1 and self._simple_work:
            share += self._simple_work / max(elements, matrix_flops(), 1)
        operators = tuple(name for name, work in self._work.most_common() if work or not has_computed)
        return StockWork(
            share=round(min(share, 1.0), 4), operators=operators, is_fallback=is_all_stock and has_computed
        )

    def _is_scratch(self, storage: UntypedStorage) -> bool:
        return id(storage) not in self._input_storages

    def _note_use(self, tensors: list[Tensor]) -> None:
        for tensor in [] if self._has_own_work else tensors:
            for storage in _storages([tensor]):
                if (then := self._left_as.get(storage)) is None:
                    # A tensor without dimensions is usually a Python number that PyTorch has wrapped.
                    self._has_own_work |= self._is_scratch(storage) and tensor.dim() > 0
                elif (now := self._fingerprint(storage)) is not None:
                    self._pairs.append((then, now))

    def _fingerprint(self, storage: UntypedStorage) -> Tensor | None:
        """Bytes that change when the storage does. This gives None once the share no longer depends on them."""
        self._has_own_work |= not self._fingerprints_left
        if self._has_own_work:
            return None
        self._fingerprints_left -= 1
        memory = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
        if len(memory) <= SAMPLE_BYTES:
            return memory.clone()
        total = memory[: len(memory) // 8 * 8].view(torch.int64).sum(0, keepdim=True)
        return torch.cat([memory[:SAMPLE_BYTES], memory[-8:], total.view(torch.uint8)])


@cache
def _traits(func: Any) -> _Traits:
    if not hasattr(func, "_schema"):
        return _Traits(_Role.OTHER)
    name, arguments = func._schema.name.partition("::")[2].removesuffix("_"), func._schema.arguments
    if func.is_view or torch.Tag.inplace_view in func.tags or name in _VIEWS:
        return _Traits(_Role.VIEW)
    # Such operators as `zeros_like` and `new_zeros` take only a shape or a dtype from their tensor.
    plain_name = name.removeprefix("new_").removesuffix("_like")
    is_simple = name in _SIMPLE or any(tag.name in ("pointwise", "reduction") for tag in func.tags)
    role = _Role.SIMPLE if is_simple else _Role.OTHER
    role = _Role.FILL if plain_name in _FILLS else _Role.COPY if name in _COPIES else role
    written = set(written_parameters(func))
    unread = written if role in (_Role.FILL, _Role.COPY) else {each.name for each in arguments if each.is_out}
    return _Traits(
        role,
        parameters=tuple(each.name for each in arguments),
        written=frozenset(written),
        unread=frozenset(unread if plain_name == name else {"self", *unread}),
    )


def _tensors(values: Iterable[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors(value)


def _storages(tensors: list[Tensor]) -> list[UntypedStorage]:
    return [each.untyped_storage() for each in tensors if is_dense(each) and each.numel()]


def _largest(tensors: list[Tensor]) -> int:
    return max((each.numel() for each in tensors if not each.is_meta), default=0)


def _is_whole(tensor: Tensor) -> bool:
    return not is_dense(tensor) or not 0 < tensor.nbytes < tensor.untyped_storage().nbytes()


def is_dense(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and tensor.layout is torch.strided and not tensor.is_meta
