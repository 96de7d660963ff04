"""This module chooses the variant for a call as Hugging Face's loader does, or says why there is none."""

import textwrap
from contextlib import suppress
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from opgauge.expressions.limits import PastLimit
from opgauge.expressions.sandbox import value_of
from opgauge.kernels.webgpu.bindings import UniformBinding, resolve_bindings
from opgauge.kernels.webgpu.manifest import Manifest, Variant
from opgauge.kernels.webgpu.package import PackageError
from opgauge.kernels.webgpu.scope import Request, Scope, base_scope, with_derived
from opgauge.records.errors import Unjudgeable
from opgauge.wgsl._device import Device

_MATRICES = "chromium-experimental-subgroup-matrix"
# The features that a `when` clause may ask for.
_FEATURES = ("shader-f16", "subgroups", "subgroup-size-control", _MATRICES)
REJECTIONS_SHOWN = 3


class _Standing(NamedTuple):
    """Whether a variant can take a call. It is eligible if it has no `rejection`."""

    rejection: str | None = None
    is_demoted: bool = False


def choose_variant(manifest: Manifest, request: Request, device: Device) -> tuple[Variant, Scope]:
    """The variant, and the scope that it was chosen in.

    Raises Unjudgeable if only the device is in the way, and NotImplementedError if no variant is meant for the call.
    """
    choice = _Choice(manifest, request, device)
    eligible = []
    for variant in choice.candidates:
        if (standing := choice.standing(variant)).rejection is None:
            eligible.append(variant)
            if not standing.is_demoted:
                return variant, choice.scope
    if eligible:
        return eligible[0], choice.scope
    if lack := _lack(manifest, request, device):
        raise Unjudgeable(f"the package needs {lack} for this case, which wgpu lacks on this adapter")
    # The last to be tried are the most general, so their reasons say most.
    reasons: dict[str | None, str] = {}
    for variant in reversed(choice.candidates):
        reasons.setdefault(choice.standing(variant).rejection, variant.id)
    shown = [f"{name}: {reason}" for reason, name in reasons.items()][:REJECTIONS_SHOWN]
    raise NotImplementedError(f"no variant takes this call; {'; '.join(shown)}")


def _lack(manifest: Manifest, request: Request, device: Device) -> str | None:
    """What a device would need for some variant to take the call, if anything would do."""

    @cache
    def given(features: frozenset[str]) -> _Choice:
        return _Choice(manifest, request, replace(device, features=device.features | features))

    choice = given(frozenset())
    if all(map(choice.lacked, manifest.variants)):
        return choice.lacked(choice.candidates[-1])
    for variant in reversed(choice.candidates):
        lacked, required = choice.lacked(variant), frozenset([*manifest.requires.features, *variant.requires.features])
        if not lacked and choice.failed_clause(variant) is None:
            # It is superseded, or its `demoteWhen` fails, and no feature would change that.
            continue
        for asked in [[], *([name] for name in _FEATURES if name not in device.features | required)]:
            with suppress(NotImplementedError):
                if (lacked or asked) and given(required.union(asked)).failed_clause(variant) is None:
                    return " and ".join(filter(None, [lacked, *(f"the feature {name}" for name in asked)]))
    return None


class _Choice:
    """The standing of each variant for one call on one device."""

    def __init__(self, manifest: Manifest, request: Request, device: Device) -> None:
        self._manifest, self._device = manifest, device
        self.scope = with_derived(base_scope(manifest, request, device), manifest.derive)
        self.candidates = [each for each in manifest.variants if request.variant in (None, each.id)]
        self._standings: dict[str, _Standing] = {}

    def standing(self, variant: Variant) -> _Standing:
        if variant.id not in self._standings:
            self._standings[variant.id] = self._judged(variant)
        return self._standings[variant.id]

    def _judged(self, variant: Variant) -> _Standing:
        if lacked := self.lacked(variant):
            return _Standing(f"it needs {lacked}")
        if failed := self.failed_clause(variant):
            return _Standing(failed)
        for other in self._manifest.variants:
            if other.id in variant.superseded_by and self.standing(other) == _Standing():
                return _Standing(f"it is superseded by {other.id}")
        answers = [self._answer(clause) for clause in variant.demote_when]
        errors = [answer for answer in answers if isinstance(answer, str)]
        return _Standing(errors[0]) if errors else _Standing(is_demoted=any(answers))

    def lacked(self, variant: Variant) -> str | None:
        """The first thing that the variant needs of the device and does not get."""
        manifest, device = self._manifest, self._device
        for requires in (manifest.requires, variant.requires):
            features = [*requires.features, *([_MATRICES] if requires.subgroup_matrix_configs else [])]
            if missing := [name for name in dict.fromkeys(features) if name not in device.features]:
                return " and ".join(f"the feature {name}" for name in missing)
            for name, least in requires.limits.items():
                if device.limits.get(name, 0) < least:
                    return f"a {name} of {least:,.0f}"
            if device.adapter_info.get("subgroupMinSize", 0) < (requires.subgroup_min_size or 0):
                return f"a subgroupMinSize of {requires.subgroup_min_size}"
        for step in variant.shader_passes():
            uniforms = sum(isinstance(each, UniformBinding) for each in resolve_bindings(manifest, variant, step))
            for kind, count in (("Storage", len(step.bindings) - uniforms), ("Uniform", uniforms)):
                if count > device.limits[name := f"max{kind}BuffersPerShaderStage"]:
                    return f"a {name} of {count}"
        return None

    def failed_clause(self, variant: Variant) -> str | None:
        for clause in [*self._manifest.when, *variant.when]:
            if (answer := self._answer(clause)) is not True:
                return answer or f"{_quoted(clause)} is not true"
        return None

    def _answer(self, clause: str) -> bool | str:
        """Whether the clause is exactly true, or else its error."""
        try:
            return value_of(clause, self.scope) is True
        except PastLimit as error:
            raise PackageError(f"{_quoted(clause)}: {error}") from None
        except ValueError as error:
            return f"{_quoted(clause)} fails: {error}"


def _quoted(clause: str) -> str:
    return f"`{textwrap.shorten(clause[:1000], 160, placeholder=' ...')}`"
