"""The dataflow of some PyTorch code: the ATen calls that it makes, and which results feed which.

Python has many spellings of one computation, and they all meet at this level. Views and casts are called moves here.
They are kept apart from the other calls, since two pieces of code may compute the same while moving it differently.
"""

import logging
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch._dispatch.python import no_python_dispatcher
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx import Node
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from opgauge.ops.dispatch import family_of, named_arguments, storage_id, tensors_in, written_parameters


@dataclass(eq=False)
class Step:
    """One ATen call. Its arguments are by name, with a `Value` for each tensor."""

    op: Any
    arguments: dict[str, Any]
    # The node of a graph that made the call.
    node: Node | None

    @property
    def name(self) -> str:
        """The same for an operator and for its in-place form, and whichever library PyTorch picks for a dtype."""
        return family_of(self.op).replace("cudnn_", "native_").replace("miopen_", "native_")

    @property
    def is_cast(self) -> bool:
        return self.name == "_to_copy" and self.arguments["device"] in (None, self.operand.tensor.device)

    @property
    def is_move(self) -> bool:
        return bool(self.op.is_view) or self.name == "_unsafe_view" or self.is_cast

    @property
    def operand(self) -> "Value":
        return next(each for each in tree_leaves(self.arguments) if isinstance(each, Value))

    @property
    def written(self) -> list["Value"]:
        declared = written_parameters(self.op)
        return [each for name in declared for each in tree_leaves(self.arguments[name]) if isinstance(each, Value)]


@dataclass(eq=False)
class Value:
    """A tensor, between two writes to it. It is result number `index` of its step, and an input has no step."""

    tensor: Tensor
    step: Step | None = None
    index: int = 0
    # The value that a move took, and otherwise None.
    source: "Value | None" = field(init=False)

    def __post_init__(self) -> None:
        self.source = self.step.operand if self.step and self.step.is_move else None

    @property
    def root(self) -> "Value":
        """The value before any moves."""
        return self.source.root if self.source else self

    @property
    def moves(self) -> list["Value"]:
        """The values after its root, up to itself."""
        return [*self.source.moves, self] if self.source else []

    @property
    def is_cast(self) -> bool:
        return self.step is not None and self.step.is_cast

    @property
    def storage(self) -> int:
        return storage_id(self.tensor)

    def repeat_move(self, tensor: Tensor) -> Tensor:
        """Moves another tensor as this value was moved."""
        assert self.step is not None
        if self.is_cast:
            return tensor.to(self.tensor.dtype)
        others = list(self.step.arguments.items())[1:]
        return tree_leaves(self.step.op(tensor, **dict(others)))[self.index]  # type: ignore[no-any-return]


class Dataflow(TorchDispatchMode):
    """A dispatch mode that notes the steps taken inside it. They belong to `node`, which its user may change."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.steps: list[Step] = []
        self.node: Node | None = None
        self._values: dict[int, Value] = {}
        self._sharing: dict[int, list[Tensor]] = defaultdict(list)

    def value_of(self, tensor: Tensor) -> Value:
        return self._values.get(id(tensor)) or self._note(Value(tensor))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if not any(True for _ in tensors_in(result)):
            return result
        named = named_arguments(func, args, kwargs or {})
        self.steps.append(step := Step(func, tree_map_only(Tensor, self.value_of, named), self.node))
        for written in step.written:
            # Its other views now hold something that no step describes.
            for view in self._sharing.pop(written.storage, []):
                self._note(Value(view))
        for index, each in enumerate(tree_leaves(result)):
            if isinstance(each, Tensor):
                self._note(Value(each, step, index))
        return result

    def _note(self, value: Value) -> Value:
        self._values[id(value.tensor)] = value
        self._sharing[value.storage].append(value.tensor)
        return value


@contextmanager
def faking(mode: FakeTensorMode) -> Iterator[None]:
    """Inside this, tensors have fixed sizes and no memory, even in the middle of a compilation."""
    has_gradients = torch.is_grad_enabled()
    with (
        _disable_current_modes(),
        # A compiler turns this on, and it splits some operators in another way than eager mode does.
        no_python_dispatcher(),
        # Inference mode would hide the parts of operators such as `linear`.
        torch.inference_mode(False),
        torch.set_grad_enabled(has_gradients),
        # A checkpointed region would count these tensors among those that it has to compute again.
        torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach),
        # PyTorch logs each call that it refuses, and a search for a match makes many.
        mock.patch.object(logging.getLogger(FakeTensorMode.__module__), "disabled", True),
        mode,
    ):
        yield


def stand_in(example: Any, device: torch.device | str | None = None) -> Any:
    """A tensor or a number like this one, at the sizes of the call that is being compiled.

    Raises LookupError for a size that depends on a tensor's values.
    """
    if isinstance(example, torch.SymInt | torch.SymFloat | torch.SymBool):
        if (hint := example.node.hint) is None:
            raise LookupError(example)
        return example.node.pytype(hint)
    if not isinstance(example, Tensor):
        return example
    shape, strides = list(map(stand_in, example.shape)), list(map(stand_in, example.stride()))
    made = torch.empty_strided(shape, strides, dtype=example.dtype, device=device or example.device)
    if not example.requires_grad:
        return made
    with torch.enable_grad():
        # Autograd lets nothing write to a leaf.
        inner = made.requires_grad_().clone()
    return inner if inner.stride() == made.stride() else made
