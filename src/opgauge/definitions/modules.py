"""Keeps the parameters of a module reference and of a kernel equal, whether they are as built or varied.

Each party has an instance of its own, and values are copied into it. So a kernel may keep pointers to its weights, and
cuDNN keeps its packed RNN weights. Buffers are put back before each call.
"""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from types import CellType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn

# A bias or a norm's weight gets noise of this size, which is enough to show if it is ignored.
VARIATION = 0.5


@dataclass(frozen=True)
class Weight:
    """One parameter or buffer, or a tensor that is a plain attribute."""

    name: str
    tensor: Tensor

    @property
    def is_varied(self) -> bool:
        """Other buffers are often constants or tables, which a kernel may have written into its code."""
        is_weight = isinstance(self.tensor, nn.Parameter) or self.name.endswith(("running_mean", "running_var"))
        return is_weight and self.tensor.is_floating_point() and self.tensor.numel() > 0


@contextmanager
def noting_creation(created: list[Tensor]) -> Iterator[None]:
    """Adds to `created` each parameter and buffer that any module registers meanwhile."""

    def note(module: nn.Module, name: str, tensor: Tensor) -> None:
        created.append(tensor)

    hooks = nn.modules.module
    with hooks.register_module_parameter_registration_hook(note), hooks.register_module_buffer_registration_hook(note):
        yield


def weights_of(module: nn.Module) -> list[Weight]:
    """Its parameters, then its buffers, then its other tensors."""
    plain = (
        (f"{prefix}.{name}".lstrip("."), value)
        for prefix, part in module.named_modules()
        for name, value in vars(part).items()
        if isinstance(value, Tensor)
    )
    return [Weight(*each) for each in (*module.named_parameters(), *module.named_buffers(), *plain)]


class Original:
    """A module reference as it was built, which is never run. `created` gives its tensors' order of creation."""

    def __init__(self, module: nn.Module, created: Sequence[Tensor]) -> None:
        self.module, self.weights = module, weights_of(module)
        self._order = _creation_order(self.weights, created)
        self.trainable = [each.name for each in self.weights if _is_trainable(each.tensor)]
        self.nbytes = sum(each.tensor.nbytes for each in self.weights)

    def value(self, position: int, *, is_varied: bool) -> Tensor:
        weight = self.weights[position]
        value = weight.tensor.detach()
        if not (is_varied and weight.is_varied):
            return value
        generator = torch.Generator().manual_seed(position)
        noise = torch.randn(value.shape, generator=generator, dtype=torch.float32, device="cpu").to(value.device)
        if weight.name.endswith("running_var"):
            return (value * noise.mul_(VARIATION).exp_()).to(value.dtype)
        is_vector = sum(size > 1 for size in value.shape) < 2
        size = 0.0 if value.numel() < 2 else float(value.float().std())
        return noise.mul_(max(size, VARIATION) if is_vector else size or VARIATION**5).add_(value).to(value.dtype)

    def copy(self, device: torch.device, *, is_wide: bool = False) -> "Instance":
        module = _moved(_copied(self.module), device, is_wide=is_wide)
        own = weights_of(module)
        return Instance(self, module, own, [_Link(at, at, _as_it_is) for at in range(len(own))])

    def matched(self, module: nn.Module, created: Sequence[Tensor], device: torch.device, *, lends: bool) -> "Instance":
        """For a kernel's module, whose parameters may have other names. If it `lends`, they may have other values."""
        own = weights_of(module)
        order = _creation_order(own, created)
        links = self._links(own, order)
        for by_name in (True, False) if lends else ():
            links += self._lent(own, [at for at in order if all(at != each.target for each in links)], links, by_name)
        return Instance(self, module, weights_of(_moved(module, device)), links)

    def matched_tensors(self, tensors: Sequence[tuple[str, Tensor]]) -> "Instance":
        """For a function that holds these tensors, as a closure does."""
        own = [Weight(*each) for each in tensors]
        return Instance(self, None, own, self._links(own, list(range(len(own)))))

    def _lent(self, own: list[Weight], free: list[int], links: list["_Link"], by_name: bool) -> Iterator["_Link"]:
        """Gives each parameter that has no counterpart yet to the first free one of its shape."""
        for source in [at for at in self._order if all(at != each.source for each in links)]:
            weight = self.weights[source]
            fitting = [at for at in free if own[at].is_varied and own[at].tensor.shape == weight.tensor.shape]
            for at in [at for at in fitting if weight.is_varied and (own[at].name == weight.name or not by_name)][:1]:
                free.remove(at)
                own[at].tensor.detach().copy_(weight.tensor.detach())
                yield _Link(source, at, _as_it_is)

    def _links(self, own: list[Weight], order: list[int]) -> list["_Link"]:
        """Pairs tensors by their values. Among equal ones, as norms' weights are, the name decides, or the order."""
        links: dict[int, _Link] = {}
        by_size: dict[int, list[int]] = {}
        for at in order:
            by_size.setdefault(own[at].tensor.numel(), []).append(at)
        tests: list[Callable[[Weight, Weight], bool]] = [
            lambda one, other: one.name == other.name,
            lambda one, other: isinstance(one.tensor, nn.Parameter) == isinstance(other.tensor, nn.Parameter),
            lambda *_: True,
        ]
        for test in tests:
            taken = {link.source for link in links.values()}
            for source in (each for each in self._order if each not in taken):
                weight = self.weights[source]
                is_constant = _is_constant(weight.tensor)
                for at in by_size.get(weight.tensor.numel(), ()):
                    is_free = at not in links and (test(weight, own[at]) or not is_constant)
                    if is_free and (transform := _transform(weight.tensor.detach(), own[at].tensor.detach())):
                        links[at] = _Link(source, at, transform)
                        if is_constant:
                            break
        return list(links.values())


@dataclass(frozen=True)
class _Link:
    """Says that the tensor at `target` holds the original's at `source`, perhaps reshaped or transposed."""

    source: int
    target: int
    transform: Callable[[Tensor], Tensor]


class Instance:
    """One party's own parameters and buffers. `module` is None for a kernel that is a function."""

    def __init__(self, original: Original, module: nn.Module | None, own: list[Weight], links: list[_Link]) -> None:
        self.module, self.weights = module, own
        self._original, self._links, self._is_varied = original, links, False
        # Each table of buffers or attributes, with the values that it starts every call with.
        self._tables = [
            (table, {name: each.clone() for name, each in table.items() if each is not None and _is_reset(each)})
            for part in (module.modules() if module is not None else ())
            for table in (part._buffers, vars(part))
        ]
        self._tables = [(table, values) for table, values in self._tables if values]

    def prepare(self, *, is_varied: bool) -> None:
        """Comes before each call."""
        if is_varied != self._is_varied:
            if is_varied and (stray := self._stray()):
                raise NotImplementedError(f"its parameters cannot be varied, since {stray}")
            self._assign(is_varied)
        for table, values in self._tables:
            table.update({name: each.clone() for name, each in values.items()})

    def current(self) -> list[Tensor]:
        """Its parameters and buffers, for a kernel that takes them as arguments."""
        return [*self.module.parameters(), *self.module.buffers()] if self.module is not None else []

    def changed_buffers(self) -> tuple[int, ...]:
        """For a copy of the original, the positions of the floating-point buffers that the latest call changed."""
        assert self.module is not None
        buffers, weights = dict(self.module.named_buffers()), enumerate(self._original.weights)
        kept = ((at, each) for at, each in weights if each.name in buffers and each.tensor.is_floating_point())
        return tuple(at for at, each in kept if not torch.equal(buffers[each.name].cpu(), each.tensor.cpu()))

    def reader(self, position: int) -> Callable[[], Tensor]:
        """Comes after `prepare`. After the call, its function gives this party's value of the original's buffer."""
        weight = self._original.weights[position]
        if (link := next((each for each in self._links if each.source == position), None)) is None:
            raise RuntimeError(
                f"the reference updates its buffer `{weight.name}`, and the kernel holds nothing like it"
            )
        own, module = self.weights[link.target], self.module
        if module is None:
            # A function's tensors are in no table, so they are put back here, and every call writes the same memory.
            start = link.transform(self._original.value(position, is_varied=self._is_varied))
            own.tensor.detach().copy_(start.reshape(own.tensor.shape))
        path, _, name = own.name.rpartition(".")
        owner = None if module is None else module.get_submodule(path)
        is_reshaped = own.tensor.shape != weight.tensor.shape or link.transform is _transposed
        mapped_back = _mapping_back(weight.tensor, is_transposed=link.transform is _transposed)

        def read() -> Tensor:
            value = own.tensor.clone() if owner is None else getattr(owner, name)
            return (mapped_back(value) if is_reshaped else value).to(weight.tensor.dtype)

        return read

    def named_from(self, weights: Sequence[Tensor]) -> dict[str, Tensor]:
        """Its tensors by name, made of these in place of the original's. Raises if some cannot be made so."""
        if self.module is None or len(self._links) < len(self.weights):
            raise NotImplementedError("it holds tensors that are not the reference's")
        made = ((self.weights[each.target], each.transform(weights[each.source])) for each in self._links)
        return {own.name: tensor.reshape(own.tensor.shape).to(own.tensor.dtype) for own, tensor in made}

    def trainable(self) -> list[tuple[list[Tensor], Callable[[Tensor], Tensor]]]:
        """For each trainable parameter of the original: its counterparts, and how a gradient of theirs maps back."""
        found = []
        for at, weight in enumerate(self._original.weights):
            if _is_trainable(weight.tensor):
                links = [each for each in self._links if each.source == at]
                own = [tensor for each in links if (tensor := self.weights[each.target].tensor).requires_grad]
                if not own and (stray := self._stray()):
                    raise NotImplementedError(f"the gradient of `{weight.name}` cannot be found, since {stray}")
                is_transposed = any(each.transform is _transposed for each in links[:1])
                found.append((own, _mapping_back(weight.tensor, is_transposed=is_transposed)))
        return found

    def _assign(self, is_varied: bool) -> None:
        starts = {id(table.get(name)): value for table, values in self._tables for name, value in values.items()}
        current = weights_of(self.module) if self.module is not None else self.weights
        by_name = {each.name: each.tensor for each in current}
        with torch.no_grad():
            for link in (each for each in self._links if self._original.weights[each.source].is_varied):
                weight = self.weights[link.target]
                tensor = by_name.get(weight.name, weight.tensor) if self.module is not None else weight.tensor
                value = link.transform(self._original.value(link.source, is_varied=is_varied))
                starts.get(id(tensor), tensor).copy_(value.reshape(tensor.shape))
        self._is_varied = is_varied

    def _stray(self) -> str | None:
        """A tensor that matches none of the original's may have been computed from one, and would then go stale."""
        linked = {link.target for link in self._links}
        varied = [each.tensor.numel() for each in self._original.weights if each.is_varied]
        if self.module is None and not self._links and varied:
            return "it neither takes them as arguments nor holds them"
        least = max(min(varied, default=0), 2)
        strays = (each for at, each in enumerate(self.weights) if at not in linked and each.tensor.numel() >= least)
        if (stray := next((each for each in strays if each.tensor.is_floating_point()), None)) is None:
            return None
        return f"its tensor `{stray.name or list(stray.tensor.shape)}` equals none of the reference's"


def _is_trainable(tensor: Tensor) -> bool:
    return isinstance(tensor, nn.Parameter) and tensor.requires_grad


def _is_reset(value: object) -> bool:
    return isinstance(value, Tensor) and not value.requires_grad


def _is_constant(tensor: Tensor) -> bool:
    return tensor.numel() == 0 or bool((tensor == tensor.flatten()[0]).all())


def _creation_order(weights: list[Weight], created: Sequence[Tensor]) -> list[int]:
    turns = {id(tensor): turn for turn, tensor in reversed(list(enumerate(created)))}
    return sorted(range(len(weights)), key=lambda at: turns.get(id(weights[at].tensor), len(turns)))


def _as_it_is(tensor: Tensor) -> Tensor:
    return tensor


def _transposed(tensor: Tensor) -> Tensor:
    return tensor.T


def _transform(source: Tensor, own: Tensor) -> Callable[[Tensor], Tensor] | None:
    if source.is_floating_point() != own.is_floating_point():
        return None
    for transform in (_as_it_is, _transposed) if source.dim() == 2 else (_as_it_is,):
        wanted = transform(source).reshape(-1)
        # A look at the start spares most tensors of one size a whole comparison.
        if all(torch.equal(wanted[part].to(own), own.reshape(-1)[part]) for part in (slice(8), slice(None))):
            return transform
    return None


def _mapping_back(original: Tensor, *, is_transposed: bool) -> Callable[[Tensor], Tensor]:
    shape = original.shape
    return (lambda each: each.reshape(shape[::-1]).T) if is_transposed else (lambda each: each.reshape(shape))


def _copied(module: nn.Module) -> nn.Module:
    """A deep copy. Python's own would leave a lambda that the module holds calling the original's layers."""
    held = (value for part in module.modules() for value in vars(part).values())
    copies: dict[int, Any] = {}
    cells: list[tuple[CellType, CellType]] = []
    for function in (each for each in held if isinstance(each, FunctionType) and each.__closure__):
        closure = tuple(CellType() for _ in function.__closure__ or ())
        twin = FunctionType(function.__code__, function.__globals__, function.__name__, function.__defaults__, closure)
        twin.__kwdefaults__ = function.__kwdefaults__
        copies[id(function)] = twin
        cells += zip(function.__closure__ or (), closure, strict=True)
    copied = copy.deepcopy(module, copies)
    for old, new in cells:
        # A cell is empty if its variable was never assigned.
        with suppress(ValueError):
            new.cell_contents = copies.get(id(old.cell_contents), old.cell_contents)
    return copied


def _moved(module: nn.Module, device: torch.device, *, is_wide: bool = False) -> nn.Module:
    """`Module.to` would leave the tensors that are plain attributes behind."""

    def moved(tensor: Tensor) -> Tensor:
        return tensor.to(device, torch.float64 if is_wide and tensor.is_floating_point() else tensor.dtype)

    for part in module.modules():
        plain: dict[str, Any] = {name: moved(each) for name, each in vars(part).items() if isinstance(each, Tensor)}
        vars(part).update(plain)
    return module._apply(moved)  # type: ignore[no-any-return]
