"""Draws a definition's case again and again, each time with new values of the same shapes."""

import hashlib
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from enum import Enum, auto
from typing import Any

import numpy
import torch
from torch.overrides import TorchFunctionMode

from opgauge.definitions.loaded import Example, LoadedDefinition
from opgauge.definitions.structure import is_table
from opgauge.definitions.template import Template
from opgauge.records.errors import BrokenDefinition

# The cases are listed under this seed, so it is the one that is sure to give their shapes.
LISTING_SEED = "listing"
# Two draws whose tensors start with this many equal elements are taken to be the same.
FINGERPRINT = 64


class _Way(Enum):
    """A way to run a definition's `cases`. They are tried in this order, the quickest first."""

    SKIPPING_AHEAD = auto()
    ON_THE_DEVICE = auto()
    # For code that needs the CPU, such as NumPy or a `torch.Generator()`.
    ON_THE_CPU = auto()
    # For a case whose shapes are random too.
    AS_LISTED = auto()


class Draws:
    """The source of one case's values. `args` is its text, which every draw must match.

    Where the author's code gives the same floats again, as a fixed seed or a fixed example does, they are shuffled.
    A kernel could otherwise pass by repeating its first answer.
    """

    def __init__(
        self, loaded: LoadedDefinition, reference: Callable[..., Any], position: int, args: str, device: torch.device
    ) -> None:
        self._loaded, self._reference, self._position, self._args = loaded, reference, position, args
        self._device, self._ways = device, list(_Way)
        self.template, tensors = self._draw(LISTING_SEED)
        self._fingerprints = {label: _fingerprint(tensor) for label, tensor in tensors.items()}

    def tensors(self, seed: str) -> dict[str, torch.Tensor]:
        """By label, on the device."""
        _, tensors = self._draw(seed)
        floats = {label: each for label, each in tensors.items() if each.is_floating_point()}
        repeated = [label for label, each in floats.items() if self._is_repeated(label, each)]
        # A job's first draw has the run's seed itself, and gets the author's values as they are.
        if seed.isdigit() or not repeated:
            return tensors
        generator = torch.Generator(self._device).manual_seed(_number(seed))
        free = [label for label in repeated if not is_table(tensors[label], is_alone=len(tensors) == 1)]
        for label in free:
            tensors[label] = _shuffled(tensors[label], generator)
        if all(self._is_repeated(label, tensors[label]) for label in floats):
            # All are constant or have a structure, which a factor keeps.
            factor = random.Random(seed).uniform(0.5, 1)
            tensors |= {label: (each.double() * factor).to(each.dtype) for label, each in floats.items()}
        return tensors

    def _is_repeated(self, label: str, tensor: torch.Tensor) -> bool:
        return torch.equal(_fingerprint(tensor), self._fingerprints[label])

    def _draw(self, seed: str) -> tuple[Template, dict[str, torch.Tensor]]:
        for way in list(self._ways)[:-1]:
            with suppress(BrokenDefinition):
                return self._drawn(way, seed)
            self._ways.remove(way)
        return self._drawn(_Way.AS_LISTED, seed)

    def _drawn(self, way: _Way, seed: str) -> tuple[Template, dict[str, torch.Tensor]]:
        device = self._device if way in (_Way.SKIPPING_AHEAD, _Way.ON_THE_DEVICE) else torch.device("cpu")
        with drawing(self._loaded, device, LISTING_SEED if way is _Way.AS_LISTED else seed) as reseed:
            example: Example = self._loaded.draw(self._position, reseed, skips_ahead=way is _Way.SKIPPING_AHEAD)
            template = Template(example, self._reference)
        tensors = template.tensors(example)
        if str(template.arguments) != self._args or any(each.is_meta for each in tensors.values()):
            raise BrokenDefinition(
                f"{self._loaded.path}: case {self._position + 1} was {self._args} when it was listed, but under the "
                f"same seed it is now {template.arguments}"
            )
        return template, {label: each.detach().to(self._device) for label, each in tensors.items()}


@contextmanager
def drawing(loaded: LoadedDefinition, device: torch.device, seed: str) -> Iterator[Callable[[int], None]]:
    """Surrounds the code that makes a definition's cases. It yields a function that seeds the case at a position."""

    def reseed(position: int) -> None:
        # `torch.manual_seed` takes a millisecond, which it spends on the kinds of device that are not in use.
        torch.default_generator.manual_seed(number := _number(f"{seed} {position}"))
        if device.type == "cuda" or torch.cuda.is_initialized():
            torch.cuda.manual_seed(number)

    with seeds_kept(), loaded.running(), torch.device(device), _OnDevice(device):
        # Python's generator mostly chooses sizes and scalars, which must not change from one draw to the next.
        random.seed(0)
        numpy.random.seed(_number(seed) % 2**32)
        yield reseed


@contextmanager
def seeds_kept() -> Iterator[None]:
    """Restores the global generators afterwards, since a kernel's own random numbers must not repeat."""
    states = random.getstate(), numpy.random.get_state()
    try:
        with torch.random.fork_rng([torch.cuda.current_device()] if torch.cuda.is_initialized() else []):
            yield
    finally:
        random.setstate(states[0])
        numpy.random.set_state(states[1])


class _OnDevice(TorchFunctionMode):
    """Takes "cuda" in a definition's cases to mean the device in use, so that they can be judged on a CPU too."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def moved(value: Any) -> Any:
            return self._device if isinstance(value, str | torch.device) and str(value).startswith("cuda") else value

        if func is torch.Tensor.cuda:
            return args[0].to(self._device)
        kwargs = {name: moved(value) if name == "device" else value for name, value in (kwargs or {}).items()}
        return func(*(map(moved, args) if func is torch.Tensor.to else args), **kwargs)


def _number(seed: str) -> int:
    return int.from_bytes(hashlib.sha256(seed.encode()).digest()[:7])


def _fingerprint(tensor: torch.Tensor) -> torch.Tensor:
    """Elements from all over the tensor, since its start may be zeros in every draw."""
    if not tensor.numel():
        return tensor.new_empty(0, dtype=torch.float64)
    at = torch.arange(FINGERPRINT, device=tensor.device) * 1_000_003 * 7919 % tensor.numel()
    coordinates = []
    for size in reversed(tensor.shape):
        at, coordinate = at // size, at % size
        coordinates.append(coordinate)
    plain = tensor.view(torch.uint8) if tensor.element_size() == 1 else tensor.real
    return plain[tuple(reversed(coordinates))].double().nan_to_num()


def _shuffled(tensor: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """Along each dimension by itself, so that a row which sums to 1 still does."""
    plain = tensor.view(torch.uint8) if tensor.element_size() == 1 else tensor
    for dim, size in enumerate(tensor.shape):
        plain = plain.index_select(dim, torch.randperm(size, generator=generator, device=tensor.device))
    return plain.view(tensor.dtype)
