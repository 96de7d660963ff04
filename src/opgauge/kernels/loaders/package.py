"""Runs a WebGPU package, by recording its planned passes as the dispatches of a WGSL kernel."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy

from opgauge import wgsl
from opgauge.kernels.loaders.loaded import LoadedKernel
from opgauge.kernels.loaders.package_outputs import Outputs
from opgauge.kernels.webgpu.manifest import Port
from opgauge.kernels.webgpu.package import PackageError, package_of
from opgauge.kernels.webgpu.planning import CallPlan, plan_call
from opgauge.kernels.webgpu.ports import in_onnx_order, match_call, values_of
from opgauge.kernels.webgpu.scope import Request, Tensor
from opgauge.ops import find_operator
from opgauge.ops.operator import Function, Operator
from opgauge.records.argument_text import parse_arguments
from opgauge.records.case import Case
from opgauge.records.errors import NotApplicable, Unjudgeable
from opgauge.records.kernel import Kernel
from opgauge.records.webgpu_dtypes import STORAGE
from opgauge.wgsl._device import Device
from opgauge.wgsl._plan import Buffer, Dispatch, Plan, current_plan


class PackageKernel(LoadedKernel):
    """A package of Hugging Face's format. It plans each call as their loader would."""

    def __init__(self, kernel: Kernel, scratch: Path | None = None) -> None:
        assert kernel.snapshot is not None
        self._kernel, self._package = kernel, package_of(kernel.snapshot)
        self._manifest = self._package.manifest
        self._input_ports, self._output_ports = (in_onnx_order(self._manifest, side) for side in ("inputs", "outputs"))

    def function_for(self, operator: Operator) -> Function:
        outputs = Outputs(self._manifest, self._output_ports, operator)
        plans: dict[str, CallPlan] = {}

        def call(*positional: Buffer | None, **keyword: Any) -> object:
            self.variant = None
            try:
                inputs, request = self._request(operator, positional, keyword)
                wanted = outputs.of(request, positional, keyword)
                tensors = dict(request.tensors) | wanted
                if (key := repr(request := replace(request, tensors=tensors))) not in plans:
                    plans[key] = self._plan(request, current_plan().device())
            except (NotImplementedError, Unjudgeable) as error:
                if self._kernel.is_alternative:
                    raise NotApplicable(str(error)) from None
                raise
            self.variant = plans[key].variant
            buffers = self._record(plans[key], inputs, request)
            returned = [buffers[name] if name in wanted else None for name in self._output_ports]
            while returned and returned[-1] is None:
                returned.pop()
            return returned[0] if len(returned) == 1 else tuple(returned)

        return call

    def _request(
        self, operator: Operator, positional: Sequence[Buffer | None], keyword: Mapping[str, Any]
    ) -> tuple[dict[str, Buffer], Request]:
        named = dict(zip(operator.parameters, positional, strict=False))
        inputs, attrs, args = match_call(self._manifest, self._input_ports, named, keyword, operator.defaults)
        tensors = {name: Tensor(each.shape, each.dtype) for name, each in inputs.items()}
        tunables, variant = dict(self._kernel.tunables), self._kernel.variant
        return inputs, Request(tensors=tensors, attrs=attrs, args=args, tunables=tunables, variant=variant)

    def _plan(self, request: Request, device: Device) -> CallPlan:
        plan = plan_call(self._package, request, device)
        for simpler in _with_a_pin_less(request) if self._kernel.is_alternative else ():
            try:
                other = plan_call(self._package, simpler, device)
            except (NotImplementedError, PackageError, Unjudgeable):
                continue
            if other == plan:
                raise NotApplicable("another job of this run has the same shaders and dispatches")
        return plan

    def _record(self, planned: CallPlan, inputs: Mapping[str, Buffer], request: Request) -> dict[str, Buffer]:
        """Adds the call's buffers and dispatches to the current plan, and gives the buffers by name."""
        plan, buffers = current_plan(), {}
        for name, tensor in request.tensors.items():
            port, is_output = self._manifest.ports[name], name in self._manifest.outputs
            kept_as = "uint8" if port.layout else STORAGE[port.storage or tensor.dtype].kept_as
            if name not in inputs:
                buffers[name] = wgsl.empty(tensor.shape, kept_as)
            elif kept_as != inputs[name].dtype or is_output:
                # A port that is updated in place gets a copy, since ONNX's inputs never change.
                buffers[name] = plan.new_buffer(tensor.shape, kept_as, _converted(name, port, inputs[name], kept_as))
            else:
                buffers[name] = inputs[name]
            if is_output:
                plan.read_as[buffers[name]] = tensor.dtype
        for name, (tensor, is_zeroed) in planned.intermediates.items():
            buffers[name] = (wgsl.zeros if is_zeroed else wgsl.empty)(tensor.shape, STORAGE[tensor.dtype].kept_as)
        for step in planned.steps:
            bound = {
                name: wgsl.constant(source) if isinstance(source, bytes) else buffers[source]
                for name, source in step.bindings.items()
            }
            plan.dispatches.append(Dispatch(step.wgsl, "main", bound, step.workgroups, (), step.label, is_padded=False))
        return buffers


def _with_a_pin_less(request: Request) -> Iterator[Request]:
    if request.variant is not None:
        yield replace(request, variant=None)
    for dropped in request.tunables:
        yield replace(request, tunables={name: each for name, each in request.tunables.items() if name != dropped})


def _converted(name: str, port: Port, buffer: Buffer, dtype: str) -> bytes:
    values = values_of(buffer)
    if port.narrowing is not None and values.size:
        fitted = values.clip(numpy.iinfo(dtype).min, numpy.iinfo(dtype).max)
        if port.narrowing == "checked" and (fitted != values).any():
            raise NotImplementedError(f"the package keeps `{name}` as {dtype}, which cannot hold all of its values")
        values = fitted
    return bytes(values.astype(dtype).tobytes())


def shaders_for(kernel: Kernel, case: Case, device: Device) -> list[tuple[str, str]]:
    """The name and the final WGSL of each pass that a package would run for a case on this device. It runs nothing."""
    operator, plan = find_operator(case.op, parse_arguments(case.args), "webgpu"), Plan({}, lambda: device)
    buffers = [
        spec
        and plan.new_buffer(
            spec.shape,
            spec.dtype.torch_name,
            bytes(spec.nbytes) if spec.values is None else numpy.array(spec.values, spec.dtype.torch_name).tobytes(),
        )
        for spec in operator.arguments.positional
    ]
    with plan.recording():
        PackageKernel(kernel).function_for(operator)(*buffers, **operator.arguments.keyword)
    return [(each.label, each.shader) for each in plan.dispatches if each.label]
