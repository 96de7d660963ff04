"""Writes WebGPU packages in Hugging Face's format."""

import base64
import hashlib
import json

from support import judge_case, make_case

from opgauge.kernels.selection import KernelSet

# `body` is a derived value, so that one template serves every pass.
TEMPLATE = """{{ env.wgsl.resourceDeclarations }}
@compute @workgroup_size({{ tunables.THREADS }})
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
  let i = id.x;
  if i < params.count { {{ body }} }
}
"""


def uniform(**values):
    return {"name": "params", "struct": [{"name": name, "type": "u32", "value": each} for name, each in values.items()]}


def step(body="y[i] = -x[i];", bindings=("x", "y"), count="numel(shapes.y)", **more):
    """A pass that runs `body` for each `i` below `count`."""
    usual = {
        "shader": "each.wgsl.jinja",
        "derive": {"body": json.dumps(body)},
        "bindings": [*bindings, uniform(count=count)],
        "dispatch": {"threads": count, "workgroupSize": "tunables.THREADS"},
    }
    return usual | more


def variant(name, *passes, **more):
    return {"id": name, "passes": list(passes) or [step()], **more}


def write_package(root, *variants, files=None, **manifest):
    """By default it negates. `files` has more files, as text or as JSON data."""
    usual = {
        "name": "Neg",
        "inputs": {"x": {"dtype": "T"}},
        "outputs": {"y": {"dtype": "T", "shape": "shapes.x"}},
        "typeConstraints": {"T": ["float32", "float16", "int32", "int8"]},
        "tunables": {"THREADS": {"default": 64}},
        "variants": list(variants) or [variant("plain")],
    }
    folder, digests = root / "build" / "webgpu", {}
    for name, content in ({"manifest.json": usual | manifest, "each.wgsl.jinja": TEMPLATE} | (files or {})).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))
        digests[name] = base64.b64encode(hashlib.sha256((folder / name).read_bytes()).digest()).decode()
    metadata = {"digest": {"algorithm": "sha256", "files": digests}, "webgpu": {"manifestSpec": "2.1"}}
    (folder / "metadata.json").write_text(json.dumps(metadata))
    return root


def kernel_of(package, op="Neg"):
    (kernel,) = KernelSet(package).assign([f"ai.onnx.{op}"])[f"ai.onnx.{op}"]
    return kernel


def judge_package(package, args="((T([300], f32),), {})", op="Neg", **settings):
    return judge_case(make_case(f"ai.onnx.{op}", args), kernel_of(package, op), device="webgpu", **settings)
