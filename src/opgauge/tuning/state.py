"""What a step changes, so that it can be run again from the same start, and left as it was found."""

import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy
import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils._python_dispatch import TorchDispatchMode

from opgauge.ops.dispatch import named_arguments, storage_id, tensors_in, written_parameters


class State(TorchDispatchMode):
    """The state before one run of a step. It is found out during that run, inside `noting`.

    It has every tensor that the step writes to and did not make, the parameters and their gradients, the optimisers'
    settings and the random generators. Values are kept in the host's memory. Other Python objects are not covered.
    """

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        # The modules' parameters and any other tensors that get gradients, and the modules' buffers. All are by id.
        self.leaves: dict[int, Tensor] = {}
        self.buffers: dict[int, Tensor] = {}
        self.names: dict[int, str] = {}
        self.dtypes: set[torch.dtype] = set()
        self.devices: set[str] = set()
        self.is_random = False
        self._values: dict[tuple[Any, ...], tuple[Tensor, Tensor]] = {}
        self._gradients: dict[int, Tensor | None] = {}
        self._optimisers: dict[torch.optim.Optimizer, tuple[list[dict[str, Any]], set[Tensor]]] = {}
        self._modules: set[nn.Module] = set()
        self._made: set[int] = set()
        self._seeds = random.getstate(), numpy.random.get_state(), torch.get_rng_state()
        self._cuda_seeds = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Nothing is compiled while it is noted."""
        return False

    @contextmanager
    def noting(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(nn.modules.module.register_module_forward_pre_hook(self._note_module))
            stack.enter_context(register_optimizer_step_pre_hook(self._note_optimiser))
            stack.enter_context(self)
            yield

    def restore(self) -> None:
        # Where two views overlap, the one that was noted first has the older values.
        for tensor, values in reversed(self._values.values()):
            with torch.inference_mode(tensor.is_inference()):
                tensor.copy_(values)
        for key, gradient in self._gradients.items():
            self.leaves[key].grad = gradient
        for optimiser, (groups, _) in self._optimisers.items():
            for group, settings in zip(optimiser.param_groups, groups, strict=False):
                group.update(settings)
        random.setstate(self._seeds[0])
        numpy.random.set_state(self._seeds[1])
        torch.set_rng_state(self._seeds[2])
        if self._cuda_seeds:
            torch.cuda.set_rng_state_all(self._cuda_seeds)

    def forget_optimisers(self) -> None:
        """Removes what optimisers have made since, such as Adam's first moments."""
        for optimiser, (_, known) in self._optimisers.items():
            for parameter in [each for each in optimiser.state if each not in known]:
                del optimiser.state[parameter]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        given = [each for each in tensors_in((args, kwargs)) if _is_plain(each)]
        for tensor in given:
            if tensor.requires_grad and tensor.is_leaf and not tensor._is_view():
                self._note_leaf(tensor)
        named = named_arguments(func, args, kwargs) if isinstance(func, torch._ops.OpOverload) else {}
        for name, value in named.items():
            # Batch norm does not declare its writes.
            if name in written_parameters(func) or name.startswith("running_"):
                for tensor in tensors_in(value):
                    self._keep(tensor)
        # Attention counts as random even without dropout.
        self.is_random |= torch.Tag.nondeterministic_seeded in getattr(func, "tags", ()) and named.get("dropout_p") != 0
        result = func(*args, **kwargs)
        outputs = [each for each in tensors_in(result) if _is_plain(each)]
        # `torch.tensor` makes its result without an operator, and then passes it through this one.
        old = () if func is torch.ops.aten.lift_fresh.default else map(storage_id, given)
        self._made |= set(map(storage_id, outputs)).difference(old)
        self.dtypes |= {each.dtype for each in outputs if each.is_floating_point()}
        self.devices |= {each.device.type for each in outputs}
        return result

    def _keep(self, tensor: Tensor) -> None:
        if not _is_plain(tensor) or storage_id(tensor) in self._made or 0 in tensor.stride():
            return
        if (key := (tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype)) not in self._values:
            with torch.utils._python_dispatch._disable_current_modes():
                self._values[key] = tensor.data, tensor.detach().to("cpu", copy=True)

    def _note_leaf(self, tensor: Tensor) -> None:
        if id(tensor) not in self.leaves and storage_id(tensor) not in self._made:
            self.leaves[id(tensor)], self._gradients[id(tensor)] = tensor, tensor.grad
            self._keep(tensor)

    def _note_module(self, module: nn.Module, _: object) -> None:
        if module in self._modules:
            return
        self._modules.update(module.modules())
        for name, tensor in (*module.named_parameters(), *module.named_buffers()):
            if _is_plain(tensor) and tensor.is_floating_point():
                self.names.setdefault(id(tensor), name)
                if isinstance(tensor, nn.Parameter):
                    self._note_leaf(tensor)
                else:
                    self.buffers[id(tensor)] = tensor

    def _note_optimiser(self, optimiser: torch.optim.Optimizer, *_: object) -> None:
        if optimiser not in self._optimisers:
            groups = [{k: v for k, v in group.items() if k != "params"} for group in optimiser.param_groups]
            self._optimisers[optimiser] = groups, set(optimiser.state)


def _is_plain(tensor: Tensor) -> bool:
    return (
        type(tensor) in (Tensor, nn.Parameter)
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_meta)
    )
