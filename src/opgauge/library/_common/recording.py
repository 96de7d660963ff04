"""A recording notes one call's allocations and launches, and writes the function that repeats them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from .launch import current_place, observer
from .sizes import ceil_div

# It takes a function like `empty_strided`, and the address of each tensor among the arguments.
Replay = Callable[..., Any]
# Tensors that are not returned share one allocation, each as well aligned as it would be alone.
SCRATCH_ALIGNMENT = 512
_ALLOCATORS = frozenset({"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"})
_ABOUT_LAYOUTS = frozenset({"promote_types", "result_type", "is_non_overlapping_and_dense"})


class _NotReplayable(Exception):
    pass


class Recording(TorchDispatchMode):
    """It traces every tensor back to a root, which is an argument, an allocation or a look-back workspace.

    The replay's source holds only names that are made here. Every value reaches it as a global.
    """

    def __init__(self, arguments: Sequence[Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._device, self._arguments = arguments[0].device, len(arguments)
        self._place = current_place(arguments[0])
        # By each tensor's id: the name of its root's address, that address, and the tensor, which keeps its id in use.
        self._roots = {id(each): (f"given{at}", each.data_ptr(), each) for at, each in enumerate(arguments)}
        self._allocations: dict[str, Tensor] = {}
        self._globals: dict[str, Any] = {}
        self._steps: list[str] = []
        self._is_replayable = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Otherwise the first dispatch imports Dynamo, which takes seconds."""
        return False

    def __enter__(self) -> "Recording":
        self._token = observer.set(self)
        super().__enter__()  # type: ignore[no-untyped-call]
        return self

    def __exit__(self, *error: Any) -> None:
        observer.reset(self._token)
        super().__exit__(*error)  # type: ignore[no-untyped-call]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func.overloadpacket.__name__ in _ALLOCATORS and result.device == self._device:
            self._allocations[name := f"new{len(self._allocations)}"] = result
            self._roots[id(result)] = name, result.data_ptr(), result
        # Some operators that may return a view, such as `reshape`, may also copy.
        elif func.is_view and isinstance(result, Tensor) and result.untyped_storage() is args[0].untyped_storage():
            if id(args[0]) in self._roots:
                self._roots[id(result)] = *self._roots[id(args[0])][:2], result
        elif func.overloadpacket.__name__ not in _ABOUT_LAYOUTS and not getattr(result, "is_meta", False):
            self.give_up()
        return result

    def claimed(self, workspace: Tensor, claim: Callable[[], tuple[Tensor | None, int]]) -> None:
        name = f"workspace{len(self._steps)}"
        self._roots[id(workspace)] = name, workspace.data_ptr(), workspace
        self._steps += f"held_{name}, epoch_{name} = {self._global(claim)}()", f"{name} = held_{name}.data_ptr()"

    def launched(self, compiled: Any, head: tuple[Any, ...], first: Sequence[Any], last: tuple[Any, ...]) -> None:
        # A replay would not wait for another stream, as autograd does when it runs a node on one.
        if current_place(first[0]) != self._place:
            self.give_up()
        # Its function may be unloaded with it.
        self._global(compiled)
        try:
            arguments = f"*{self._global(head)}, {self._listed(first)}*{self._global(last)}"
        except _NotReplayable:
            self.give_up()
        else:
            self._steps.append(f"{self._global(compiled.run)}({arguments})")

    def give_up(self) -> None:
        self._is_replayable = False

    def replay_of(self, result: Any) -> Replay | None:
        returned: dict[str, Tensor] = {}
        try:
            answer = self._returned(result, returned)
        except _NotReplayable:
            return None
        if not self._is_replayable:
            return None
        lines = [*self._allocating(returned), *self._steps, f"return {answer}"]
        parameters = ", ".join(f"given{at}" for at in range(self._arguments))
        exec("\n    ".join([f"def replay(allocate, {parameters}):", *lines]), self._globals)
        replay: Replay = self._globals.pop("replay")
        return replay

    def _global(self, value: Any) -> str:
        self._globals[name := f"value{len(self._globals)}"] = value
        return name

    def _root_of(self, tensor: Tensor) -> tuple[str, int]:
        """Autograd makes aliases without an operator. Those are known by their storage, if just one root has it."""
        if id(tensor) in self._roots:
            roots = {self._roots[id(tensor)][:2]}
        else:
            storage = tensor.untyped_storage()
            roots = {(name, at) for name, at, each in self._roots.values() if each.untyped_storage() is storage}
        if len(roots) != 1:
            raise _NotReplayable
        ((name, address),) = roots
        return name, tensor.data_ptr() - address

    def _listed(self, values: Sequence[Any]) -> str:
        """Writes a launch's arguments. The one after a workspace is its epoch."""
        source, root = "", ""
        for each in values:
            before, root = root, ""
            if isinstance(each, Tensor):
                root, offset = self._root_of(each)
                source += f"{root} + {offset}, " if offset else f"{root}, "
            elif type(each) is tuple:
                source += f"({self._listed(each)}), "
            else:
                source += f"epoch_{before}, " if before.startswith("workspace") else f"{self._global(each)}, "
        return source

    def _returned(self, value: Any, returned: dict[str, Tensor]) -> str:
        """Writes the result, each of whose tensors must be laid out as it was allocated."""
        if type(value) is tuple:
            return f"({''.join(self._returned(each, returned) + ', ' for each in value)})"
        if value is None:
            return "None"
        name, _ = self._root_of(value)
        whole = self._allocations.get(name)
        if whole is None or (whole.shape, whole.stride(), whole.dtype) != (value.shape, value.stride(), value.dtype):
            raise _NotReplayable
        returned[name] = value
        return f"held_{name}"

    def _allocating(self, returned: dict[str, Tensor]) -> list[str]:
        lines: list[str] = []
        parts, scratch = [], 0
        for name, tensor in self._allocations.items():
            if name in returned:
                layout = self._global((tuple(tensor.shape), tensor.stride(), tensor.dtype))
                lines += f"held_{name} = allocate(*{layout})", f"{name} = held_{name}.data_ptr()"
            else:
                parts.append(f"{name} = scratch + {scratch}")
                scratch += ceil_div(tensor.untyped_storage().nbytes(), SCRATCH_ALIGNMENT) * SCRATCH_ALIGNMENT
        if parts:
            layout = self._global(((scratch,), (1,), torch.uint8))
            lines += f"held_scratch = allocate(*{layout})", "scratch = held_scratch.data_ptr()", *parts
        return lines
