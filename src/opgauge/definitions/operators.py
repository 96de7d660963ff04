"""Makes the operators that the judge needs from a definition: forward and backward, as recorded and as derived."""

import inspect
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, cached_property, lru_cache
from typing import Any

import torch
from msgspec import structs
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from opgauge.definitions.calling import UPSTREAM_GRADIENT, Caller, Implementation, Plan
from opgauge.definitions.draws import Draws, seeds_kept
from opgauge.definitions.identity import Identity
from opgauge.definitions.latitude import Latitude
from opgauge.definitions.loaded import SEED, LoadedDefinition
from opgauge.definitions.modules import Original, noting_creation
from opgauge.definitions.survey import Counting, Limiting, ScoreWatch
from opgauge.definitions.template import declared_parameters, spec_of
from opgauge.definitions.widening import Widening
from opgauge.kernels.loaders.private_imports import DEFINITION
from opgauge.ops.cost import Cost
from opgauge.ops.dispatch import StockMode, tensors_in
from opgauge.ops.domains import Given
from opgauge.ops.operator import Chain, Function, Operator
from opgauge.ops.rule import Fit, Rule
from opgauge.records.argument_text import parse_arguments
from opgauge.records.arguments import Arguments, TensorSpec, contiguous_strides
from opgauge.records.case import Case
from opgauge.records.definition import BACKWARD, GRADIENTS, PARAMETERS, UPSTREAM
from opgauge.records.errors import MisdeclaredOutputs, Unjudgeable

# A call of other sizes than the case's may take the reference this many operators, and tensors this large.
MOST_OPERATORS = 4000
MOST_ELEMENTS = 2**24
# Autograd hands a backward pass such gradients: the last one after a `sum`.
_UPSTREAM_STRIDES: dict[str, Callable[[tuple[int, ...]], tuple[int, ...]]] = {
    "transposed": lambda shape: contiguous_strides(shape[::-1])[::-1],
    "sliced": lambda shape: contiguous_strides(tuple(size + 3 for size in shape)),
    "broadcast": lambda shape: (0,) * len(shape),
}


class Defined:
    """A definition on one device, with the implementations of it that have been built."""

    def __init__(self, loaded: LoadedDefinition, device: torch.device) -> None:
        self.loaded, self.device = loaded, device
        created: list[Tensor] = []
        with seeds_kept(), loaded.running(), noting_creation(created):
            self.reference = loaded.reference()
        self.original = Original(self.reference, created) if isinstance(self.reference, nn.Module) else None
        self.identity = Identity(self.reference)
        self._kernels: dict[object, Implementation] = {}
        self._cases: dict[str, DefinedCase] = {}

    def case(self, case: Case) -> "DefinedCase":
        """The latest is kept, since edge cases and the search start from one case again and again."""
        if case.id not in self._cases:
            self._cases.clear()
            self._cases[case.id] = DefinedCase(self, case)
        return self._cases[case.id]

    @property
    def namespaces(self) -> list[object]:
        """The modules and classes that the reference's code is in."""
        parts = self.original.module.modules() if self.original else ()
        return [*self.loaded.namespaces, *{type(part) for part in parts}]

    @contextmanager
    def importing_kernel(self) -> Iterator[Mapping[str, Any]]:
        """Yields the names that its file may use. A module that it builds starts from the reference's seed."""
        with seeds_kept():
            torch.manual_seed(SEED)
            yield {**self.loaded.shared_names, DEFINITION: self.loaded.module}

    @cached_property
    def baseline(self) -> Implementation:
        return self.own_copy()

    @cached_property
    def oracle(self) -> Implementation:
        return self.own_copy(is_wide=True)

    def own_copy(self, *, is_wide: bool = False) -> Implementation:
        if self.original is None:
            return Implementation(self.reference)
        with self.loaded.running():
            instance = self.original.copy(self.device, is_wide=is_wide)
        assert instance.module is not None
        return Implementation(instance.module, instance)

    def build(self, kernel: Any, held: Sequence[tuple[str, Tensor]] = ()) -> None:
        """Sets up a kernel that is a module or a class of them, or a function that holds tensors of its own."""
        if kernel in self._kernels:
            return
        created: list[Tensor] = []
        module = kernel
        if isinstance(kernel, type) and issubclass(kernel, nn.Module):
            with seeds_kept(), noting_creation(created):
                module = self.loaded.built_like_reference(kernel)
            module = module if self.original is None or self.original.module.training else module.eval()
        if not isinstance(module, nn.Module):
            if self.original is not None and held:
                self._kernels[kernel] = Implementation(kernel, self.original.matched_tensors(held))
        elif self.original is None:
            self._kernels[kernel] = Implementation(module.to(self.device))
        else:
            instance = self.original.matched(module, created, self.device, lends=self.loaded.lends_weights)
            self._kernels[kernel] = Implementation(module, instance)

    def implementation(self, kernel: Function, arguments: int) -> Implementation:
        """A function for a module takes the parameters and then the buffers after the case's own `arguments`."""
        if kernel in self._kernels or self.original is None:
            return self._kernels.get(kernel) or Implementation(kernel)
        declared = declared_parameters(kernel)
        is_open = not declared or any(each.kind is inspect.Parameter.VAR_POSITIONAL for each in declared)
        room = sum(each.default is each.empty and each.kind <= each.POSITIONAL_OR_KEYWORD for each in declared)
        if not is_open and room <= arguments:
            return Implementation(kernel, self.original.matched_tensors([]))
        count = len(self.original.weights) if is_open else room - arguments
        return Implementation(kernel, self._passed.instance, count)

    @cached_property
    def _passed(self) -> Implementation:
        return self.own_copy()


class DefinedCase:
    """One case of a definition. `recorded` is its operator, and `derived` gives those of calls near it."""

    def __init__(self, defined: Defined, case: Case) -> None:
        self._defined, self._case, self._loaded = defined, case, defined.loaded
        self._draws = Draws(defined.loaded, defined.reference, case.position, case.args, defined.device)
        self._template, self._is_backward = self._draws.template, case.op.endswith(BACKWARD)
        self._derived = lru_cache(maxsize=8)(self._derive)
        self._outputs = lru_cache(maxsize=64)(self._survey)
        self._confirm_outputs = cache(self._require_declared_outputs)

    @cached_property
    def recorded(self) -> Operator:
        """Every tensor of its calls is the author's."""
        domains = dict.fromkeys(self._template.specs(self._template.arguments), Given())
        try:
            return self._operator(self._template.arguments, domains, self._draws.tensors)
        except (Unjudgeable, MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            raise self._loaded.broken(error) from error

    def derived(self, arguments: Arguments) -> Operator:
        return self._derived(str(arguments))

    def _derive(self, text: str) -> Operator:
        arguments, latitude = parse_arguments(text), self._latitude
        latitude.require(self._case.position, arguments)
        if self._defined.original is not None:
            usual, specs = (self._template.specs(each).values() for each in (self._template.arguments, arguments))
            if [each.dtype for each in usual] != [each.dtype for each in specs]:
                raise Unjudgeable("a module takes only the dtype of its parameters")
        elif PARAMETERS in arguments.keyword:
            raise Unjudgeable("the reference has no parameters")
        kept = latitude.kept(arguments)
        try:
            operator = self._operator(arguments, latitude.domains, lambda _: kept, is_limited=True)
        except (Unjudgeable, MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            raise Unjudgeable(f"the reference raised {type(error).__name__}: {error}") from None
        return replace(operator, asked=arguments, types=latitude.types, variants=self._variants())

    @cached_property
    def _latitude(self) -> Latitude:
        def stays_finite(tensors: Mapping[str, Tensor]) -> bool:
            try:
                results = self._forward(self._template.arguments, tensors)
            except (RuntimeError, ValueError, AssertionError):
                return False
            return not any(each.float().isnan().any() for each in tensors_in(results) if each.is_floating_point())

        @cache
        def has_scores() -> bool:
            self._forward(self._template.arguments, self._draws.tensors("0"), watch := ScoreWatch())
            return watch.has_scores

        return Latitude(self._loaded, self._template, self._draws.tensors("0"), stays_finite, has_scores)

    @cached_property
    def _changed_buffers(self) -> tuple[int, ...]:
        original = self._defined.original
        if original is None or not self._loaded.judges_buffers or next(original.module.buffers(), None) is None:
            return ()
        self._forward(self._template.arguments, self._draws.tensors("0"))
        assert self._defined.baseline.instance is not None
        return self._defined.baseline.instance.changed_buffers()

    def _variants(self) -> dict[str, Fit]:
        def setting(name: str, value: str) -> Fit:
            return lambda _: {name: value}

        original = self._defined.original
        has_parameters = original is not None and any(each.is_varied for each in original.weights)
        variants = {"the parameters are varied": setting(PARAMETERS, "varied")} if has_parameters else {}
        layouts = _UPSTREAM_STRIDES if self._is_backward else ()
        return variants | {f"the output's gradient is {name}": setting(UPSTREAM, name) for name in layouts}

    def _operator(
        self,
        arguments: Arguments,
        domains: Mapping[str, Any],
        given: Callable[[str], Mapping[str, Tensor]],
        *,
        is_limited: bool = False,
    ) -> Operator:
        defined, template = self._defined, self._template
        plan = Plan(template=template, varies_parameters=PARAMETERS in arguments.keyword)
        keyword = _passed(arguments).keyword
        is_resized = is_limited and _shapes(arguments) != _shapes(template.arguments)
        outputs = self._outputs(str(_bare(arguments)), is_resized) if is_resized or self._is_backward else {}
        names: tuple[str, ...] = ()
        if self._is_backward:
            if not outputs:
                raise Unjudgeable("no output of the reference depends on an input that requires a gradient")
            plan = replace(plan, differentiated=tuple(outputs))
            keyword[UPSTREAM_GRADIENT] = _upstream(list(outputs.values()), arguments.keyword.get(UPSTREAM))
            trainable = defined.original.trainable if defined.original else []
            names = tuple(f"the gradient of `{name}`" for name in (*template.gradients, *trainable))
        else:
            plan = replace(plan, buffers=self._changed_buffers)
        weights = defined.original.weights if defined.original else []
        parameters = (*template.parameters, *template.defaults, *([UPSTREAM_GRADIENT] if self._is_backward else []))
        baseline = Caller(defined.baseline, plan)

        def oracle(*positional: Any, **named: Any) -> Any:
            caller = Caller(defined.oracle, plan)
            with Widening():
                return caller(*positional, **named)

        def compiled(compiler: Callable[[Function], Function]) -> Function:
            own = defined.own_copy()
            return Caller(replace(own, function=compiler(own.function)), plan)

        shapes = {label: spec.shape for label, spec in template.specs(arguments).items()}
        chain = Chain(
            case=self._case,
            adapt=lambda kernel: Caller(defined.implementation(kernel, len(template.parameters)), plan),
            compiled=compiled,
            is_reference=defined.identity.is_running_in,
            blame=self._loaded.broken if not is_limited else None,
            weight_bytes=defined.original.nbytes if defined.original else 0,
            device=str(defined.device),
            outputs=self._loaded.declared_outputs(self._case.position, shapes),
            confirm_outputs=self._confirm_outputs,
        )
        scratch = {UPSTREAM_GRADIENT if name == "grad_output" else name for name in self._loaded.scratch}
        passed = Arguments(arguments.positional, keyword)
        return Operator(
            name=self._case.op,
            arguments=passed,
            parameters=parameters,
            defaults=template.defaults,
            keyword_only=frozenset(parameters[len(template.arguments.positional) :]),
            is_backward=self._is_backward,
            checks_shapes=True,
            baseline=baseline,
            is_stock=True,
            oracle=oracle,
            rule=Rule(
                values=lambda _: domains,
                takes_any_strides=not self._loaded.fixes_layout,
                scratch=frozenset(scratch),
            ),
            cost=self._cost_model(baseline, passed, chain.weight_bytes),
            may_be_random=True,
            defines_aliasing=False,
            dispatcher_names=defined.identity.dispatcher_names,
            given=given,
            output_names=names,
            last_output_names=tuple(f"the buffer `{weights[at].name}`" for at in plan.buffers),
            chain=chain,
        )

    def _require_declared_outputs(self) -> None:
        tensors = self._draws.tensors("0")
        shapes = {label: tuple(each.shape) for label, each in tensors.items()}
        declared = ", ".join(map(str, self._loaded.declared_outputs(self._case.position, shapes).values()))
        with self._loaded.running():
            *outputs, _ = self._forward(self._template.arguments, tensors)
        given = ", ".join(str(spec_of(each.contiguous()) if isinstance(each, Tensor) else each) for each in outputs)
        if given != declared:
            raise MisdeclaredOutputs(
                f"{self._loaded.path}: its outputs are {declared}, but its reference gives {given}"
            )

    def _survey(self, text: str, is_resized: bool) -> dict[int, TensorSpec]:
        """Runs the forward pass, and gives its differentiable outputs by position."""
        arguments = parse_arguments(text)
        tensors = self._latitude.kept(arguments) if is_resized else self._draws.tensors("0")
        for label, spec in self._template.specs(arguments).items():
            dtype = getattr(torch, spec.dtype.torch_name)
            if label not in tensors:
                tensors[label] = torch.full(spec.shape, 0.5, device=self._defined.device)
            tensors[label] = tensors[label].to(dtype)
        limits = Limiting(operators=MOST_OPERATORS, elements=MOST_ELEMENTS) if is_resized else None
        outputs = self._forward(arguments, tensors, limits)
        return {at: spec_of(each) for at, each in enumerate(outputs) if getattr(each, "requires_grad", False)}

    def _forward(self, arguments: Arguments, tensors: Mapping[str, Tensor], mode: StockMode | None = None) -> Any:
        """Runs the reference on copies of these tensors. It gives the outputs, with the copies among them."""
        copies = {label: each.clone() for label, each in tensors.items()}
        remaining = iter(self._template.specs(arguments))
        real = _passed(arguments).map(lambda each: copies[next(remaining)] if type(each) is TensorSpec else each)
        caller = Caller(self._defined.baseline, Plan(template=self._template))
        forward, _ = caller.staged_forward(real.positional, real.keyword)
        with mode or torch.enable_grad():
            return [*forward(), list(copies.values())]

    def _cost_model(self, baseline: Caller, arguments: Arguments, weight_bytes: int) -> Callable[..., Cost]:
        """The cost comes from one run of the reference. It is kept, since every call of the operator has the same."""
        costs: list[Cost] = []

        def cost(named: Any, outputs: list[Tensor]) -> Cost:
            if not costs:
                names = self._template.parameters[: len(arguments.positional)]
                costs.append(_counted(baseline, names, list(arguments.keyword), vars(named), weight_bytes))
            return costs[0]

        return cost


def _counted(
    baseline: Caller, positional: Sequence[str], keyword: Sequence[str], named: Mapping[str, Any], weight_bytes: int
) -> Cost:
    copies = tree_map_only(Tensor, Tensor.clone, {name: named[name] for name in (*positional, *keyword)})
    work = baseline.stage([copies[name] for name in positional], {name: copies[name] for name in keyword})
    with Counting() as counting:
        work()
    tensors = {name: each for name, each in copies.items() if isinstance(each, Tensor)}
    # What a backward pass needs of the inputs, the reference reads from the results that it has saved.
    is_backward = UPSTREAM_GRADIENT in keyword
    read = {name: counting.read[each.untyped_storage().data_ptr()] for name, each in tensors.items()}
    largest = max((each.numel() for each in tensors_in(copies) if each.is_floating_point()), default=1)
    return Cost(
        matrix_flops=counting.matrix_flops,
        matrix_dtype=_narrowest(counting.matrix_dtype, tensors),
        is_convolution=counting.has_convolution,
        flops_each=counting.other_flops / max(largest, 1),
        read={} if is_backward else read,
        weight_bytes=weight_bytes,
    )


def _narrowest(dtype: torch.dtype | None, tensors: Mapping[str, Tensor]) -> torch.dtype | None:
    """A reference may widen its inputs before it multiplies them, and a kernel need not."""
    floats = [each.dtype for each in tensors.values() if each.is_floating_point() and each.dim() > 1]
    return dtype and min([dtype, *floats], key=lambda each: each.itemsize if each.itemsize > 1 else math.inf)


def _passed(arguments: Arguments) -> Arguments:
    described = (GRADIENTS, PARAMETERS, UPSTREAM)
    return Arguments(arguments.positional, {k: v for k, v in arguments.keyword.items() if k not in described})


def _bare(arguments: Arguments) -> Arguments:
    """Without what cannot change the outputs' shapes."""
    return _passed(arguments).map(lambda each: TensorSpec(each.shape, each.dtype) if type(each) is TensorSpec else each)


def _shapes(arguments: Arguments) -> list[tuple[int, ...]]:
    return [each.shape for each in arguments.tensors()]


def _upstream(outputs: list[TensorSpec], layout: str | None) -> TensorSpec | list[TensorSpec]:
    if layout is not None and layout not in _UPSTREAM_STRIDES:
        raise Unjudgeable(f"`{UPSTREAM}` must be one of {', '.join(_UPSTREAM_STRIDES)}")
    specs = [
        structs.replace(each, stride=(layout and _UPSTREAM_STRIDES[layout](each.shape)) or None) for each in outputs
    ]
    return specs[0] if len(specs) == 1 else specs
