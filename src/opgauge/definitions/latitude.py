"""Says how far the judge may depart from a definition's case, in its edge cases and its search.

Only the author knows which integers are valid, and a reference accepts by accident much that no kernel need: it
broadcasts, and it clips a slice that runs past the end. So floats get new values and layouts freely, but the rest
changes only where that cannot make the call invalid.
"""

import re
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from opgauge.definitions.loaded import LoadedDefinition
from opgauge.definitions.structure import is_table
from opgauge.definitions.template import Template
from opgauge.ops.domains import Between, Domain, Given, Signed
from opgauge.ops.rule import LEAST_NORMALISED
from opgauge.records.arguments import Arguments, TensorSpec
from opgauge.records.errors import Unjudgeable

_AXIS = re.compile(r"dim[012]?|axis")
_TYPES = {bool: "bool", int: "int", float: "float"}
_EXTREME_FILLS = ("huge", "offset", "lowest", "outlier")
WIDEST_HEAD = 2049
# A large tensor's range is taken from this many of its elements.
SAMPLE = 2**16


class Latitude:
    """The calls that may be derived from one case, whose `tensors` are one draw of it.

    `stays_finite` runs the reference on such tensors, and says whether its results are finite. `has_scores` says
    whether it takes the softmax of a matrix product.
    """

    def __init__(
        self,
        loaded: LoadedDefinition,
        template: Template,
        tensors: Mapping[str, Tensor],
        stays_finite: Callable[[Mapping[str, Tensor]], bool],
        has_scores: Callable[[], bool],
    ) -> None:
        self._loaded, self._template, self._has_scores = loaded, template, has_scores
        self._specs = template.specs(template.arguments)
        # The tensors that keep their author's values.
        self._kept = {
            label: each
            for label, each in tensors.items()
            if not each.is_floating_point() or is_table(each, is_alone=len(tensors) == 1)
        }
        self._integers = {label: each for label, each in self._kept.items() if _holds_integers(each)}
        self.domains: dict[str, Domain] = {
            label: Given() if label in self._kept else _domain(label, tensors, stays_finite) for label in tensors
        }
        sizes = {size for spec in self._specs.values() for size in spec.shape}
        ends = {label: {int(each.max()), int(each.sum())} & sizes for label, each in self._integers.items()}
        # Offsets and lengths divide a dimension, which must then keep its size, as they must keep their number.
        self._offsets = {label for label, each in self._integers.items() if _are_offsets(each, ends[label])}
        self._divided = {size for label in self._offsets for size in ends[label]}
        self._largest_integer = max((int(each.max()) for each in self._integers.values()), default=-1)
        self._batches = {each.shape[0] for label, each in self._integers.items() if each.dim()}

    @property
    def types(self) -> dict[str, str]:
        """The arguments that the search may vary, with their types as a PyTorch schema spells them."""
        if self._loaded.fixes_sizes:
            return {}
        given = {**self._template.defaults, **self._named(self._template.arguments)}
        return {name: _TYPES[type(value)] for name, value in given.items() if type(value) in _TYPES}

    def require(self, position: int, arguments: Arguments) -> None:
        """Raises Unjudgeable for a call that is outside it."""
        specs = self._template.specs(arguments)
        _require(specs.keys() == self._specs.keys(), "has other tensors")
        for label, spec in specs.items():
            self._require_tensor(label, self._specs[label], spec)
        self._require_no_broadcast(specs)
        self._require_an_empty_batch(specs)
        self._require_numbers(arguments)
        self._loaded.require_allowed(position, {label: spec.shape for label, spec in specs.items()})

    def kept(self, arguments: Arguments) -> dict[str, Tensor]:
        """The author's values, cut to these shapes."""
        specs = self._template.specs(arguments)
        return {label: each[tuple(map(slice, specs[label].shape))] for label, each in self._kept.items()}

    def _require_tensor(self, label: str, usual: TensorSpec, spec: TensorSpec) -> None:
        _require(len(spec.shape) == len(usual.shape), "has another rank")
        is_retyped = spec.dtype is not usual.dtype
        are_floats = all(each.dtype.is_float and each.dtype.itemsize > 1 for each in (spec, usual))
        _require(not is_retyped or (are_floats and not self._loaded.fixes_layout), "has another dtype")
        _require(spec.shape == usual.shape or not self._loaded.fixes_sizes, "has other sizes")
        _require(spec.fill not in ("nan", "infinite"), "holds values that right kernels may treat differently")
        self._require_plausible_rows(usual, spec)
        for axis, (old, new) in enumerate(zip(usual.shape, spec.shape, strict=True)):
            is_batch = old in self._batches and (axis == 0 or label not in self._integers)
            is_in_range = new >= old or new > self._largest_integer or is_batch
            _require(new == old or (old != 1 and old not in self._divided and is_in_range), "may not fit its integers")
        if label in self._kept:
            self._require_kept(label, usual, spec)

    def _require_plausible_rows(self, usual: TensorSpec, spec: TensorSpec) -> None:
        old, new = (usual.shape[-1], spec.shape[-1]) if len(spec.shape) > 1 else (1, 1)
        # A kernel may compute its scores again for the backward pass, and huge ones never come out the same.
        is_huge = new > max(old, WIDEST_HEAD) or spec.fill in _EXTREME_FILLS
        _require(not (is_huge and self._has_scores()), "may have huge scores")
        _require(new in (1, old) or new >= LEAST_NORMALISED, "has rows that are empty, or too short to normalise")

    def _require_kept(self, label: str, usual: TensorSpec, spec: TensorSpec) -> None:
        why = "needs values that only the definition can give"
        _require(all(new <= old for old, new in zip(usual.shape, spec.shape, strict=True)), why)
        _require(spec.strides == usual.strides or spec.span >= spec.numel, why)
        if label in self._offsets:
            _require(spec.shape == usual.shape, why)
        elif label in self._integers:
            _require(spec.shape[1:] == usual.shape[1:], why)
            # A batch may have the size of a dimension that these index.
            is_shared = any(usual.shape[0] in each.shape[1:] for each in self._specs.values() if usual.shape)
            largest = int(self._integers[label].max())
            _require(spec.shape == usual.shape or not (is_shared and spec.shape[0] <= largest < usual.shape[0]), why)
        elif usual.dtype.is_float:
            are_square = all(len(each.shape) > 1 and each.shape[-1] == each.shape[-2] for each in (usual, spec))
            _require(spec.shape[-1:] == usual.shape[-1:] or are_square, why)

    def _require_no_broadcast(self, specs: Mapping[str, TensorSpec]) -> None:
        """Of sizes that were equal, all become 1 or none does."""
        ones: dict[int, set[bool]] = {}
        for label, spec in specs.items():
            for old, new in zip(self._specs[label].shape, spec.shape, strict=True):
                ones.setdefault(old, set()).add(new == 1)
        _require(all(len(each) == 1 for each in ones.values()), "relies on broadcasting")

    def _require_an_empty_batch(self, specs: Mapping[str, TensorSpec]) -> None:
        """An expert may get no tokens, but a query never has no keys."""
        emptied = [spec for label, spec in specs.items() if self._specs[label].numel and not spec.numel]
        _require(not emptied or any(spec.shape[0] == 0 for spec in emptied), "is empty, but not in a first dimension")

    def _require_numbers(self, arguments: Arguments) -> None:
        usual = {**self._template.defaults, **self._named(self._template.arguments)}
        for name, value in self._named(arguments).items():
            if type(old := usual.get(name)) is int and value != old:
                is_free = not (self._integers or self._loaded.fixes_sizes)
                _require(is_free and (_AXIS.fullmatch(name) or value >= min(old, 1)), f"has another `{name}`")
            elif type(old) is float and 0 < old < 1:
                # It may be a probability or a rate of decay, which means nothing from 1 up.
                _require(type(value) in (int, float) and 0 <= value < 1, f"has a `{name}` that is no fraction")

    def _named(self, arguments: Arguments) -> dict[str, Any]:
        return dict(zip(self._template.parameters, arguments.positional, strict=False)) | arguments.keyword


def _require(holds: object, fault: str) -> None:
    if not holds:
        raise Unjudgeable(f"the call {fault}, unlike the definition's case")


def _holds_integers(tensor: Tensor) -> bool:
    """Bytes are quantised data, and index nothing."""
    return tensor.dtype in (torch.int16, torch.int32, torch.int64) and tensor.numel() > 0


def _are_offsets(tensor: Tensor, ends: set[int]) -> bool:
    """Whether it may hold the offsets or the lengths of segments. `ends` are the sizes that its largest or sum is."""
    is_rising = tensor.dim() == 1 and bool((tensor.diff() >= 0).all())
    return int(tensor.sum()) in ends or (is_rising and (bool(ends) or not bool((tensor.diff() == 1).all())))


def _domain(label: str, tensors: Mapping[str, Tensor], stays_finite: Callable[[Mapping[str, Tensor]], bool]) -> Domain:
    """Both signs, at the size of the author's values. It keeps to their range if the reference needs one sign."""
    tensor = tensors[label]
    if not tensor.numel():
        return Signed()
    sample = tensor[(0,) * (tensor.dim() - 2)].flatten()[:SAMPLE].double().nan_to_num(0, 0, 0)
    low, high, size = float(sample.min()), float(sample.max()), float(sample.square().mean().sqrt())
    if low < 0 < high or (high <= 0 and tensor.numel() == 1):
        return Signed(size or 1.0)
    if low >= 0 and stays_finite({**tensors, label: (-0.5 - tensor.float()).to(tensor.dtype)}):
        return Signed(size or 1.0)
    return Between(low, high) if low < high else Between(*sorted((low / 2, low * 2 or 1.0)))
