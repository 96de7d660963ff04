"""A request is one call of a package. This module checks it, and gives the names that its expressions can use."""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from opgauge.expressions.limits import PastLimit
from opgauge.expressions.sandbox import Malformed, value_of
from opgauge.kernels.webgpu.manifest import Argument, Manifest
from opgauge.kernels.webgpu.package import PackageError
from opgauge.records.kernel import Tunable
from opgauge.records.webgpu_dtypes import STORAGE
from opgauge.wgsl._device import Device

FOLD_WIDTH = 65535
_INTEGER_RANGES = {"u32": range(2**32), "i32": range(-(2**31), 2**31)}

Scope = dict[str, Any]


class Tensor(NamedTuple):
    """A port's shape and dtype, as the caller sees it."""

    shape: tuple[int, ...]
    dtype: str


@dataclass(frozen=True, kw_only=True)
class Request:
    """One call in the package's own terms. `tensors` has the ports that are present, inputs and outputs alike."""

    tensors: Mapping[str, Tensor]
    attrs: Mapping[str, Any] = field(default_factory=dict)
    args: Mapping[str, Any] = field(default_factory=dict)
    # These override the manifest's defaults, and its choice of a variant.
    tunables: Mapping[str, Tunable] = field(default_factory=dict)
    variant: str | None = None


def base_scope(manifest: Manifest, request: Request, device: Device) -> Scope:
    """The names before any is derived. Raises NotImplementedError for a call that the manifest rules out."""
    for name, argument in manifest.args.items():
        _check_argument(name, argument, request.args.get(name))
    if missing := [name for name, port in manifest.inputs.items() if not port.optional and name not in request.tensors]:
        raise NotImplementedError(f"the package needs the input `{missing[0]}`")
    stored = {name: manifest.ports[name].storage or tensor.dtype for name, tensor in request.tensors.items()}
    variables = _type_variables(manifest, request.tensors)
    has_half = "shader-f16" in device.features
    return {
        "shapes": {name: list(tensor.shape) for name, tensor in request.tensors.items()},
        "ranks": {name: len(tensor.shape) for name, tensor in request.tensors.items()},
        "present": {name: name in request.tensors for name in [*manifest.ports, *manifest.args]},
        "attrs": _attributes(manifest, request.attrs),
        "args": dict(request.args),
        "tensorDtypes": stored,
        "logicalDtypes": {variable: dtype for variable, (dtype, _) in variables.items()},
        "dtypes": {variable: STORAGE[stored[port]].scalar for variable, (_, port) in variables.items()},
        "tunables": {name: each.default for name, each in manifest.tunables.items()} | dict(request.tunables),
        "device": {
            "features": _set(device.features),
            "wgslLanguageFeatures": _set(device.language_features),
            "limits": dict(device.limits),
            "adapterInfo": dict(device.adapter_info),
        },
        "f16Ok": lambda dtype: has_half or dtype not in ("f16", "float16"),
        "DISPATCH_FOLD_WIDTH": FOLD_WIDTH,
        "repeat": {},
        "derive": {},
    }


def with_derived(scope: Scope, derive: Mapping[str, Any], *, leniently: bool = False) -> Scope:
    """The scope with these values added in order. `leniently` leaves out those that cannot be worked out yet."""
    scope = scope | {"derive": dict(scope["derive"])}
    for name, expression in derive.items():
        with suppress(*([NotImplementedError, PackageError] if leniently else [])):
            scope[name] = scope["derive"][name] = evaluated(f"`{name}`", expression, scope)
    return scope


def evaluated(what: str, expression: Any, scope: Scope) -> Any:
    """An expression that fails only on this call's values declines the call, as a failed `when` clause does."""
    try:
        return value_of(expression, scope)
    except (Malformed, PastLimit) as error:
        raise PackageError(f"{what}: {error}") from None
    except ValueError as error:
        raise NotImplementedError(f"the package cannot work out {what} for this call: {error}") from None


def _set(members: frozenset[str]) -> dict[str, Any]:
    return {"has": lambda name: isinstance(name, str) and name in members, "size": len(members)}


def _type_variables(manifest: Manifest, tensors: Mapping[str, Tensor]) -> dict[str, tuple[str, str]]:
    """The dtype that each type variable stands for, and a port that has it."""
    variables: dict[str, tuple[str, str]] = {}
    for name, tensor in tensors.items():
        port = manifest.ports[name]
        allowed = manifest.dtypes_of(port)
        dtype = allowed[0] if tensor.dtype == port.storage else tensor.dtype
        if dtype not in allowed:
            raise NotImplementedError(f"the package takes `{name}` as {' or '.join(allowed)}, not as {dtype}")
        if port.dtype is not None:
            bound, other = variables.setdefault(port.dtype, (dtype, name))
            if bound != dtype:
                raise NotImplementedError(f"the package needs one dtype for `{other}` and `{name}`")
    return variables


def _attributes(manifest: Manifest, given: Mapping[str, Any]) -> dict[str, Any]:
    if unknown := [name for name in given if name not in manifest.attributes]:
        raise NotImplementedError(f"the package has no attribute `{unknown[0]}`")
    attrs = manifest.defaults | dict(given)
    for name, constraint in manifest.attribute_constraints.items():
        if name not in attrs and constraint.required:
            raise NotImplementedError(f"the package needs the attribute `{name}`")
        if name in attrs and constraint.values and not any(is_same(attrs[name], each) for each in constraint.values):
            allowed = " or ".join(map(repr, constraint.values))
            raise NotImplementedError(f"the package takes {allowed} for `{name}`, not {attrs[name]!r}")
    return attrs


def is_same(first: Any, second: Any) -> bool:
    """Whether two values of an attribute are equal. ONNX keeps a fraction in float32."""
    if isinstance(first, float) and isinstance(second, float):
        return math.isclose(first, second, rel_tol=2**-24)
    return bool(first == second)


def _check_argument(name: str, argument: Argument, value: Any) -> None:
    if value is None:
        if argument.required:
            raise NotImplementedError(f"the package needs the argument `{name}`")
        return
    if argument.kind == "string":
        fits = isinstance(value, str) and value in (argument.one_of or [value])
    elif argument.kind in _INTEGER_RANGES:
        fits = isinstance(value, int) and value in _INTEGER_RANGES[argument.kind]
    else:
        fits = isinstance(value, int | float) and math.isfinite(value)
    if not fits:
        raise NotImplementedError(f"the package's argument `{name}`, of the kind {argument.kind}, cannot be {value!r}")
