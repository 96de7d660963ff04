"""One call for each WGSL skeleton, of the operator that its shader implements as it stands."""

from support import make_case

from opgauge.kernels.selection import KernelSet
from opgauge.scaffold.package import write_package
from opgauge.scaffold.signature import signature_of
from opgauge.scaffold.skeleton import write_folder

# No size is a multiple of a tile, and the rows are longer than a workgroup.
CALLS = {
    "elementwise": ("Identity", "((T([3, 171], f32),), {})"),
    "broadcast": ("Add", "((T([171], f32), T([3, 171], f32)), {})"),
    "gather": ("Flatten", "((T([3, 171], f32),), {})"),
    "reduction": ("ReduceSum", "((T([2, 3, 600], f32), T([1], i64, values=[-1])), {})"),
    "normalisation": ("Softmax", "((T([2, 3, 600], f32),), {})"),
    "scan": ("CumSum", "((T([9, 300], f32), T([], i64, values=[0])), {})"),
    "product": ("MatMul", "((T([3, 19, 37], f32), T([37, 21], f32)), {})"),
    "convolution": ("Conv", "((T([2, 3, 9, 11], f32), T([5, 3, 2, 3], f32)), {})"),
    "pooling": ("MaxPool", "((T([2, 3, 15, 18], f32),), {'kernel_shape': [2, 2], 'strides': [2, 2]})"),
    "fill": ("ConstantOfShape", "((T([1], i64, values=[1]),), {})"),
}


def case_of(pattern):
    name, args = CALLS[pattern]
    return make_case(f"ai.onnx.{name}", args)


def kernel_of(path, op):
    (kernel,) = KernelSet(path).assign([op])[op]
    return kernel


def started(folder, case, *, as_package):
    """Writes a skeleton, takes out what makes it decline, and gives it as a kernel."""
    if as_package:
        file = write_package(folder, case.op, [case]) / "build" / "webgpu" / "manifest.json"
        old, new = '"isWritten": false', '"isWritten": true'
    else:
        file = write_folder(folder, case.op, signature_of(case.op, [case]), [case], "wgsl")
        old, new = '    raise NotImplementedError("not written yet")\n', ""
    assert file.read_text().count(old) == 1
    file.write_text(file.read_text().replace(old, new))
    return kernel_of(file, case.op)
