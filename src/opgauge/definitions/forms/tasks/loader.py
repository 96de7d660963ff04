"""Loads a JSON task: runs its `reference`, and makes each workload's inputs."""

from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache, partial, wraps
from pathlib import Path, PurePath
from typing import Any

import torch
from msgspec import msgpack, structs

from opgauge.definitions.draws import seeds_kept
from opgauge.definitions.forms.tasks.axes import Shapes, require_fit, shape_of, sizes_in
from opgauge.definitions.forms.tasks.blobs import read_blob
from opgauge.definitions.forms.tasks.schema import Blob, Call, CustomInput, ScalarInput, Task
from opgauge.definitions.forms.tasks.values import random_scalar, random_tensor
from opgauge.definitions.loaded import SEED, Example, LoadedDefinition
from opgauge.definitions.template import declared_parameters
from opgauge.kernels.loaders.json_solution import returning_outputs
from opgauge.kernels.loaders.private_imports import PrivateImports
from opgauge.kernels.snapshot import write_files
from opgauge.records.arguments import DTYPES, TensorSpec
from opgauge.records.definition import Definition
from opgauge.records.errors import BrokenDefinition, Unjudgeable

# Triton needs the source of a kernel in a file.
_REFERENCE_FILE = "task/reference.py"


class JsonTask(LoadedDefinition):
    """A task's solutions may rely on its dtypes, on contiguous inputs, and on all that it says of its axes."""

    fixes_layout = True

    def __init__(self, definition: Definition, folder: Path) -> None:
        super().__init__(definition, folder)
        assert definition.snapshot is not None
        self._task = msgpack.decode(definition.snapshot.files[0][1], type=Task)
        self._interface = self._task.interface
        # A case is drawn again for every timed call, so its blobs are kept.
        self._read_blob = lru_cache(len(self._interface.inputs))(partial(read_blob, origin=definition.snapshot.origin))
        write_files(((_REFERENCE_FILE, self._interface.reference.encode()),), folder)
        with seeds_kept(), self.running():
            torch.manual_seed(SEED)
            self._module = PrivateImports(folder, folder / _REFERENCE_FILE, PurePath()).run_entry()
        self.namespaces = [self._module]
        self._run = self._function("run")
        labels, inputs = [each.name for each in declared_parameters(self._run)], self._interface.inputs
        if set(labels) == inputs.keys():
            # Some files list the inputs in another order than `run` takes them, and their names settle it.
            self._interface = structs.replace(self._interface, inputs={name: inputs[name] for name in labels})
        # The judge labels a tensor by its parameter, which need not have the input's name.
        self._input_names = dict(zip(labels, self._interface.inputs, strict=False))

    def reference(self) -> Callable[..., Any]:
        dtypes = {name: getattr(torch, port.dtype) for name, port in self._interface.outputs.items()}
        return wraps(self._run)(returning_outputs(self._run, dtypes))

    def source(self) -> str:
        return self._interface.reference

    def examples(self) -> Iterator[Callable[[], Example]]:
        return (partial(self._example, call) for call in self._task.calls)

    def draw(self, position: int, seed: Callable[[int], None], *, skips_ahead: bool) -> Example:
        seed(position)
        return self._example(self._task.calls[position])

    def require_allowed(self, position: int, shapes: Shapes) -> None:
        try:
            require_fit(self._interface, self._task.calls[position].axes, self._by_input(shapes))
        except ValueError as error:
            raise Unjudgeable(f"the definition rules out these sizes: {error}") from None

    def declared_outputs(self, position: int, shapes: Shapes) -> Mapping[str, TensorSpec]:
        sizes = sizes_in(self._interface, self._task.calls[position].axes, self._by_input(shapes))
        outputs = self._interface.outputs.items()
        return {name: TensorSpec(shape_of(port, sizes), DTYPES[port.dtype]) for name, port in outputs}

    def _by_input(self, shapes: Shapes) -> Shapes:
        return {self._input_names[label]: shape for label, shape in shapes.items() if label in self._input_names}

    def _example(self, call: Call) -> Example:
        device = torch.empty(0).device
        custom = self._custom_inputs(call, device) if CustomInput() in call.inputs.values() else {}
        inputs: list[Any] = []
        for name, port in self._interface.inputs.items():
            shape = shape_of(port, call.axes)
            match call.inputs[name]:
                case ScalarInput(value=value):
                    inputs.append(value)
                case CustomInput():
                    inputs.append(custom[name].detach() if isinstance(custom[name], torch.Tensor) else custom[name])
                case Blob() as blob:
                    inputs.append(self._stored(blob, shape, getattr(torch, port.dtype), device))
                case _:
                    is_scalar = port.shape is None
                    inputs.append(random_scalar(name, port) if is_scalar else random_tensor(self._task, name, shape))
        return Example(tuple(inputs), name=call.uuid, count=call.count)

    def _custom_inputs(self, call: Call, device: torch.device) -> Mapping[str, Any]:
        scalars = {name: each.value for name, each in call.inputs.items() if isinstance(each, ScalarInput)}
        made = self._function(entry := self._interface.custom_inputs_entrypoint or "")(call.axes | scalars, device)
        for name, each in call.inputs.items():
            if isinstance(each, CustomInput) and not (isinstance(made, Mapping) and name in made):
                raise BrokenDefinition(f"{self.path}: `{entry}` must return a dict that has `{name}`")
        return made  # type: ignore[no-any-return]

    def _stored(self, blob: Blob, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        if device.type == "meta" or 0 in shape:
            return torch.empty(shape, dtype=dtype)
        return torch.frombuffer(self._read_blob(blob), dtype=dtype).reshape(shape).to(device, copy=True)

    def _function(self, name: str) -> Callable[..., Any]:
        if not callable(found := getattr(self._module, name, None)):
            raise BrokenDefinition(f"{self.path}: its `reference` defines no function `{name}`")
        return found  # type: ignore[no-any-return]

    def _place(self, file: str, line: int | None) -> str | None:
        return f"{self.path}, line {line} of `reference`" if PurePath(file) == self.folder / _REFERENCE_FILE else None
