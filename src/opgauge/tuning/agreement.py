"""Checks a step's outputs, gradients and buffers against stock PyTorch's.

A kernel rounds differently from ATen, and a deep model magnifies that by a factor that no one knows beforehand. So the
factor is measured. The stock step is run with each parameter moved by one rounding of the step's coarsest dtype, and a
result may then be off by a few times as much as that moved it.

A compiler also keeps values in float32 that eager code rounds, and a kernel gets them rounded again. In float16 that
can matter more than any parameter does. So a compiled step may also be off by a few times as much as the eager one is.
"""

import statistics
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor

from opgauge.ops.dispatch import tensors_in
from opgauge.records.errors import OpgaugeError
from opgauge.report.text import percent
from opgauge.tracing.eager import running_eagerly
from opgauge.tuning.state import State

PERTURBED_RUNS = 2
ALLOWED_FACTOR = 3
# A long sum in float32 changes by about this much with its order, which is far more than one rounding.
LEAST_ROUNDING = 2.0**-17
TF32_ROUNDING = 2.0**-10
# A step whose typical result differs by this share from one run to the next has other inputs each time.
MOST_NOISE = 0.25

Observed = dict[str, Tensor]


class Agreement:
    """Stock PyTorch's results for the step from this state, and how far from each another may be.

    `also_eagerly` is for a compiled step that draws no random numbers, since eager code would draw other ones.
    """

    def __init__(
        self, step: Callable[[], object], state: State, *, uses_tf32: bool, also_eagerly: bool = False
    ) -> None:
        self._step, self._state = step, state
        roundings = [torch.finfo(each).eps for each in state.dtypes if each.itemsize > 1]
        self._rounding = max(TF32_ROUNDING if uses_tf32 else LEAST_ROUNDING, *roundings, 0)
        observed = self._observed()
        self._sizes = {name: _distance(each, torch.zeros_like(each)) for name, each in observed.items()}
        # The device's memory is left to the step.
        self._stock = {name: observed.pop(name).cpu() for name in list(observed)}
        if not any(not name.startswith("the buffer") for name in self._stock):
            raise OpgaugeError("the step gives nothing to check: make it return its loss or its outputs")
        noise = self._distances(self._observed())
        shares = [
            noise[name] / size for name, size in self._sizes.items() if size and not name.startswith("the buffer")
        ]
        if shares and statistics.median(shares) > MOST_NOISE:
            raise OpgaugeError(
                "the step gives other results each time, so no kernel can be checked in it: make it use one fixed "
                "batch, and start from the same cache if it has one"
            )
        moved = [noise, *(self._distances(self._observed(seed)) for seed in range(PERTURBED_RUNS))]
        if also_eagerly:
            with running_eagerly():
                moved.append(self._distances(self._observed()))
            # CUDA graphs have a pool of their own, and cannot use what that run left in the cache.
            torch.cuda.empty_cache()
        self._allowed = {
            name: ALLOWED_FACTOR * max(each[name] for each in moved if each[name] < torch.inf or each is noise)
            + self._rounding * size
            for name, size in self._sizes.items()
        }

    def difference(self) -> str | None:
        """Runs the step as things are now installed, and names the furthest result if any is too far."""
        distances = self._distances(self._observed())
        if not (beyond := [name for name, each in distances.items() if each > self._allowed[name]]):
            return None
        name = max(beyond, key=lambda each: distances[each] / (self._allowed[each] or 1e-300))
        if distances[name] == torch.inf or not self._sizes[name]:
            return f"{name} is missing, not finite or not zero"
        found, allowed = (percent(each[name] / self._sizes[name]) for each in (distances, self._allowed))
        return f"{name} is off by {found}, and rounding explains {allowed}"

    def _distances(self, observed: Observed) -> dict[str, float]:
        return {name: _distance(each, observed.get(name)) for name, each in self._stock.items()}

    def _observed(self, perturbation: int | None = None) -> Observed:
        state, observed = self._state, Observed()

        def add(name: str, tensor: Tensor | None) -> None:
            if tensor is not None:
                dense = (tensor.to_dense() if tensor.is_sparse else tensor).detach().clone()
                observed[name] = observed[name] + dense if name in observed else dense

        state.restore()
        if perturbation is not None:
            self._perturb(perturbation)
        with ExitStack() as stack:
            for at, (key, leaf) in enumerate(state.leaves.items()):
                if leaf.requires_grad:
                    name = f"the gradient of {state.names.get(key, f'tensor {at}')}"
                    stack.callback(_drop_empty_hooks, leaf)
                    stack.enter_context(leaf.register_hook(partial(add, name)))
            for at, each in enumerate(tensors_in(self._step())):
                add(f"output {at}", each)
        for key, buffer in state.buffers.items():
            add(f"the buffer {state.names[key]}", buffer)
        return observed

    def _perturb(self, seed: int) -> None:
        for leaf in self._state.leaves.values():
            if 0 not in leaf.stride() and leaf.is_floating_point():
                generator = torch.Generator(leaf.device).manual_seed(seed := seed + PERTURBED_RUNS)
                signs = torch.randint(2, leaf.shape, generator=generator, device=leaf.device, dtype=torch.int8) * 2 - 1
                with torch.inference_mode(leaf.is_inference()):
                    leaf.data.addcmul_(leaf.data, signs.to(leaf.dtype), value=self._rounding)


def _drop_empty_hooks(leaf: Tensor) -> None:
    """Autograd would go on entering Python for this tensor in every backward pass, only to find no hook."""
    if not leaf._backward_hooks:
        leaf._backward_hooks = None


def _distance(stock: Tensor, other: Tensor | None) -> float:
    """The Euclidean one, over the elements that are finite in the stock tensor."""
    if other is None or other.shape != stock.shape:
        return torch.inf
    wide = stock.dtype if stock.is_complex() or stock.dtype is torch.float64 else torch.float32
    stock, other = stock.to(other.device).to(wide), other.to(wide)
    distance = torch.linalg.vector_norm((other - stock).masked_fill_(~stock.isfinite(), 0))
    return float(distance.nan_to_num(torch.inf, torch.inf))
