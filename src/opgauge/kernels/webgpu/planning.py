"""This module plans one call of a package: its variant, its intermediates, and each pass's WGSL, uniforms and grid."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from opgauge.expressions.limits import limited
from opgauge.expressions.sandbox import render, value_of
from opgauge.kernels.webgpu.bindings import UniformBinding, declarations, resolve_bindings, uniform_bytes
from opgauge.kernels.webgpu.choice import choose_variant
from opgauge.kernels.webgpu.manifest import Field, Grid, Manifest, Pass, Variant
from opgauge.kernels.webgpu.package import Package, PackageError
from opgauge.kernels.webgpu.scope import FOLD_WIDTH, Request, Scope, Tensor, base_scope, evaluated, with_derived
from opgauge.wgsl._device import Device

MAX_PASSES = 16384
MAX_SHADER_CHARACTERS = 2**26
_COMMENT = re.compile(r"//[^\n]*|/\*.*?(?:\*/|\Z)", re.DOTALL)
# What shows that a shader needs each extension. Hugging Face's loader adds the `enable` line if it is missing.
_SIGNS = {
    "f16": re.compile(r"\bf16\b|(?<![\w.])(?:0[xX][\da-fA-F.]+[pP][+-]?\d+|[\d.]+(?:[eE][+-]?\d+)?)h\b"),
    "subgroups": re.compile(
        r"\b(?:subgroup(?:(?:Exclusive|Inclusive)?(?:Add|Mul)|And|Or|Xor|Min|Max|All|Any|Ballot|Elect|"
        r"Broadcast(?:First)?|Shuffle(?:Xor|Up|Down)?)|quad(?:Broadcast|Swap(?:X|Y|Diagonal)))\s*\("
        r"|@builtin\s*\(\s*(?:subgroup_(?:invocation_id|size|id)|num_subgroups)\s*\)"
    ),
    "subgroup_size_control": re.compile(r"@subgroup_size\s*\("),
}
_ENABLE = re.compile(r"^[ \t]*enable\s([^;\n]*);", re.MULTILINE)


class Scratch(NamedTuple):
    """An intermediate of one call."""

    tensor: Tensor
    is_zeroed: bool


@dataclass(frozen=True)
class Step:
    """One dispatch. Each binding is the name of a port or an intermediate, or else a uniform's bytes."""

    label: str
    wgsl: str
    bindings: dict[str, str | bytes]
    workgroups: tuple[int, int, int]


@dataclass(frozen=True)
class CallPlan:
    """All that one call does. It has no step for a pass with nothing to do."""

    variant: str
    intermediates: dict[str, Scratch]
    steps: list[Step]


def declared_shapes(manifest: Manifest, request: Request, names: Sequence[str]) -> dict[str, tuple[int, ...]]:
    """The shapes of these outputs by their `shape` expressions, which may not depend on the device."""
    with limited():
        scope = with_derived(base_scope(manifest, request, Device()), manifest.derive, leniently=True)
        shapes = {name: evaluated(f"the shape of `{name}`", manifest.outputs[name].shape, scope) for name in names}
    for name, shape in shapes.items():
        if not (isinstance(shape, list) and all(map(_is_count, shape))):
            raise NotImplementedError(f"the shape of `{name}` is not a list of sizes for this call")
    return {name: tuple(shape) for name, shape in shapes.items()}


def plan_call(package: Package, request: Request, device: Device) -> CallPlan:
    """Raises as `choose_variant` does, or PackageError for a fault of the variant that it chose."""
    with limited():
        variant, scope = choose_variant(package.manifest, request, device)
        if all(0 in tensor.shape for name, tensor in request.tensors.items() if name in package.manifest.outputs):
            return CallPlan(variant.id, {}, [])
        defaults = {name: each.default for name, each in variant.tunables.items()}
        scope["tunables"] = scope["tunables"] | defaults | dict(request.tunables)
        try:
            return _Planner(package, variant, with_derived(scope, variant.derive)).plan()
        except (ValueError, PackageError, NotImplementedError) as error:
            raise PackageError(f"variant `{variant.id}`: {error}") from None


class _Planner:
    """Plans the passes of a variant that has been chosen. Its methods raise ValueError, with the cause."""

    def __init__(self, package: Package, variant: Variant, scope: Scope) -> None:
        self._package, self._variant, self._scope = package, variant, scope
        self._passes = self._characters = 0

    def plan(self) -> CallPlan:
        intermediates = {}
        for each in self._variant.intermediates:
            shape = evaluated(f"the shape of `{each.id}`", each.shape, self._scope)
            sizes = [_count(size, f"a size of `{each.id}`") for size in (shape if isinstance(shape, list) else [shape])]
            intermediates[each.id] = Scratch(Tensor(tuple(sizes), each.dtype), each.zero_init)
        steps = list(self._steps(self._variant.passes, self._scope))
        used = {source for step in steps for source in step.bindings.values()}
        return CallPlan(self._variant.id, {name: each for name, each in intermediates.items() if name in used}, steps)

    def _steps(self, passes: Sequence[Pass], scope: Scope) -> Iterator[Step]:
        for each in passes:
            if each.repeat is not None:
                count = _count(evaluated("a repeat's count", each.repeat.count, scope), "a repeat's count")
                self._spend(count)
                for at in range(count):
                    own = {"index": at, "count": count, each.repeat.index: at, f"{each.repeat.index}_count": count}
                    yield from self._steps(each.passes, scope | {"repeat": scope["repeat"] | own})
                continue
            try:
                step = self._step(each, scope)
            except (ValueError, PackageError, NotImplementedError) as error:
                raise ValueError(f"pass `{each.id or each.shader}`: {error}") from None
            if step is not None:
                yield replace(step, label=f"variant `{self._variant.id}`, {step.label}")

    def _spend(self, passes: int) -> None:
        self._passes += passes
        if self._passes > MAX_PASSES:
            raise ValueError(f"it repeats its passes more than {MAX_PASSES:,} times, which is the limit")

    def _step(self, step: Pass, scope: Scope) -> Step | None:
        assert step.dispatch is not None
        # A pass also knows each type variable by its bare name, as a WGSL type.
        visible = scope["dtypes"] | scope["derive"]
        scope = with_derived(scope | visible | {"derive": visible}, step.derive)
        bindings = resolve_bindings(self._package.manifest, self._variant, step)
        bound: dict[str, str | bytes] = {
            each.name: uniform_bytes(each, [_field(member, scope) for member in each.fields])
            if isinstance(each, UniformBinding)
            else each.source
            for each in bindings
        }
        env = {"device": scope["device"], "wgsl": {"resourceDeclarations": declarations(bindings, scope["derive"])}}
        try:
            wgsl = render(self._package.templates[step.shader], scope | {"env": env})
        except ValueError as error:
            raise ValueError(f"{step.shader}: {error}") from None
        self._characters += len(wgsl)
        if self._characters > MAX_SHADER_CHARACTERS:
            raise ValueError(f"its shaders have more than {MAX_SHADER_CHARACTERS:,} characters, which is the limit")
        workgroups = _workgroups(step.dispatch, scope)
        if 0 in workgroups or (step.view_alias and all(bound[on.input] == bound[on.output] for on in step.view_alias)):
            return None
        if absent := [
            name for name in bound.values() if isinstance(name, str) and not scope["present"].get(name, True)
        ]:
            raise ValueError(f"it binds `{absent[0]}`, which this call does not have")
        return Step(f"pass `{step.id or step.shader}`", _with_extensions(wgsl), bound, workgroups)


def _is_count(value: Any) -> bool:
    return type(value) is int and value >= 0


def _count(value: Any, what: str) -> int:
    if not _is_count(value):
        shown = value if isinstance(value, int | float) else "not a number"
        raise ValueError(f"{what} is {shown}, and must be a whole number, 0 or more")
    return int(value)


def _field(member: Field, scope: Scope) -> Any:
    for given in (member.value, scope["args"].get(member.name), member.default):
        if given is not None:
            return evaluated(f"the uniform `{member.name}`", given, scope)
    if member.required if member.required is not None else not member.internal:
        raise ValueError(f"the uniform `{member.name}` has no value")
    return 0


def _workgroups(grid: Grid, scope: Scope) -> tuple[int, int, int]:
    sizes = [grid.x, 1 if grid.y is None else grid.y, 1 if grid.z is None else grid.z]
    if grid.x is None:
        count = grid.workgroups if grid.threads is None else f"ceilDiv(({grid.threads}), ({grid.workgroup_size}))"
        sizes = [f"min({count}, {FOLD_WIDTH})", f"ceilDiv({count}, {FOLD_WIDTH})", 1]
    x, y, z = (_count(size, "a size of its dispatch") for size in value_of(sizes, scope))
    return x, y, z


def _with_extensions(wgsl: str) -> str:
    code = _COMMENT.sub(" ", wgsl)
    enabled = {name for listed in _ENABLE.findall(code) for name in listed.replace(",", " ").split()}
    return (
        "".join(f"enable {name};\n" for name, sign in _SIGNS.items() if name not in enabled and sign.search(code))
        + wgsl
    )
