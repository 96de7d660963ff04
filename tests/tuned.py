"""Kernels and models for the tests of `tune` and `enable`, and a way to deploy a kernel without timing it."""

import textwrap
from contextlib import closing, contextmanager
from pathlib import Path

import torch
from support import THOROUGH

from opgauge.definitions.finding import with_model_calls
from opgauge.definitions.lister import listed
from opgauge.definitions.listing import cases_of
from opgauge.deploy.deployment import Deployment
from opgauge.deploy.inductor import forget_compiled_code
from opgauge.deploy.loading import Loader
from opgauge.deploy.placement import Placement
from opgauge.kernels.directory import LIBRARY
from opgauge.kernels.selection import KernelSet
from opgauge.tracing.eager import running_eagerly
from opgauge.tuning.definitions import definitions_for, write_calls
from opgauge.tuning.overlaps import Overlaps
from opgauge.tuning.survey import ModuleCalls, find_patterns

# NumPy stops any compiler that would look inside.
SWIGLU = """
import numpy, torch

class SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx, gate, up):
        sigmoid = gate.detach().float().cpu().sigmoid().numpy()
        sigmoid = torch.from_numpy(numpy.array(sigmoid)).to(gate.device)
        ctx.save_for_backward(gate, up, sigmoid)
        return (gate * sigmoid * up).to(gate.dtype)

    @staticmethod
    def backward(ctx, grad):
        gate, up, sigmoid = ctx.saved_tensors
        return (grad * up * sigmoid * (1 + gate * (1 - sigmoid))).to(gate.dtype), (grad * gate * sigmoid).to(up.dtype)

def swiglu_kernel_impl(gate, up):
    return SwiGLU.apply(gate, up)
"""


class Mlp(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up = torch.nn.Linear(8, 16), torch.nn.Linear(8, 16)

    def forward(self, x):
        gate = self.gate(x)
        return self.up(x) * torch.nn.functional.silu(gate) + gate


def write(file, text):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(textwrap.dedent(text))
    return file


def write_kernels(folder, **texts):
    for name, text in texts.items():
        write(Path(folder, "kernels", name, f"{name}_implementation_v1.py"), text)
    return Path(folder, "kernels")


def copying(name):
    """A kernel that is its reference. No judge sees it."""
    return f"from {name} import reference\n{name}_kernel_impl = lambda *args: reference(*args)"


def compiled(function, **options):
    """Inductor's C++ takes seconds for each graph, so the usual run leaves every operator to ATen."""
    settings = {} if THOROUGH or "mode" in options else {"options": {"fallback_by_default": True}}
    return torch.compile(function, fullgraph=True, **settings, **options)


def found_in(step, loader, names, definitions=()):
    modules = ModuleCalls()
    with running_eagerly(), modules.noting():
        step()
    references = [loader.reference(each) for each in definitions_for(definitions) if each.name in names]
    return find_patterns(step, references, modules, Overlaps()), modules


@contextmanager
def deployed(step, kernels, definitions=(), device="cpu", library=()):
    """Installs each of these kernels, or of the library's, on every call of its definition that the step makes."""
    names = library or [each.name for each in kernels.iterdir()]
    with closing(Loader(device)) as loader:
        found, modules = found_in(step, loader, names, definitions)
        placements = []
        for reference, own in found.items():
            definition = with_model_calls(write_calls(kernels.parent, reference, list(own.calls.values()), "step"))
            cases = cases_of(definition, listed(loader.reference(definition).defined.loaded), "")
            cases = [each for each in cases if each.count and each.op == reference.name]
            source = LIBRARY / reference.name if library else kernels
            [kernel] = KernelSet(source, cases=cases).assign([reference.name])[reference.name]
            hosts = [modules.host(kind) for kinds in own.hosts.values() for kind in kinds]
            placements.append(Placement(reference.name, kernel, [each.args for each in cases], cases, hosts))
        deployment = Deployment(placements, loader)
        try:
            with deployment.installed():
                yield deployment
        finally:
            forget_compiled_code()


def calls(deployment):
    """The number of calls that each operator's kernels have had."""
    return {op: sum(n for (kernel, _), n in each.items() if kernel != "aten") for op, each in deployment.counts.items()}


def training(model, run, *inputs):
    """A step that gives its loss, the gradients and the buffers."""
    start = {name: each.clone() for name, each in model.state_dict().items()}

    def step():
        model.load_state_dict(start)
        model.zero_grad()
        loss = run(*inputs).float().square().mean()
        loss.backward()
        return [each.clone() for each in (loss.detach(), *(p.grad for p in model.parameters()), *model.buffers())]

    return step
