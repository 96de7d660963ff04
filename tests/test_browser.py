"""The shaders that opgauge ships, in Chromium's own WebGPU. It refuses some WGSL that wgpu accepts."""

import base64

import numpy
import pytest
from chromium import launched
from skeletons import CALLS, case_of, kernel_of, started
from support import DATA, SCAN_PACKAGE, judge_case

from opgauge import load_cases
from opgauge.kernels.loaders.package import shaders_for
from opgauge.kernels.webgpu.package import package_of
from opgauge.kernels.webgpu.planning import plan_call
from opgauge.kernels.webgpu.scope import Request, Tensor
from opgauge.scaffold.signature import signature_of
from opgauge.scaffold.skeleton import skeleton
from opgauge.wgsl._device import Device

# SwiftShader is the adapter that Chromium has without a GPU. It has no f16.
FLAGS = ["--enable-unsafe-webgpu", "--use-webgpu-adapter=swiftshader", "--enable-unsafe-swiftshader"]


@pytest.fixture(scope="module")
def page():
    with launched(*FLAGS) as browser:
        opened = browser.new_context(offline=True).new_page()
        opened.goto((DATA / "webgpu.html").as_uri())
        yield opened


def encoded(array):
    return base64.b64encode(array.tobytes()).decode()


def test_the_scans_shaders_compile_for_the_starter_suite_and_its_own_cases(page):
    kernel, cases = kernel_of(SCAN_PACKAGE, "ai.onnx.Scan"), load_cases("starter", SCAN_PACKAGE, ops="Scan")
    shaders = [each for case in cases if "f16" not in case.args for each in shaders_for(kernel, case, Device())]
    assert {label.split("`")[1] for label, _ in shaders} == {"one_pass", "two_passes", "scanned_sums"}
    assert [(label, said) for label, wgsl in shaders if (said := page.evaluate("complaint", wgsl))] == []


# SwiftShader takes seconds over a large tile, so each variant is pinned on a small shape.
@pytest.mark.parametrize(
    ("variant", "steps", "lanes", "reverse"),
    [("no_steps", 0, 3, 0), ("one_pass", 300, 1, 0), ("two_passes", 300, 1, 1), ("scanned_sums", 7, 12, 1)],
)
def test_each_variant_of_the_scan_gives_the_right_sums(page, variant, steps, lanes, reverse):
    # Small whole numbers add up exactly in any order.
    values = numpy.random.default_rng(0).integers(-9, 10, (steps + 1, lanes)).astype("float32")
    state, rows = values[0], values[1:]
    tensors = dict.fromkeys(["initial_state", "final_state"], Tensor(state.shape, "float32"))
    tensors |= dict.fromkeys(["scan_input", "scan_output"], Tensor(rows.shape, "float32"))
    request = Request(tensors=tensors, attrs={"reverse": reverse}, variant=variant)
    plan = plan_call(package_of(kernel_of(SCAN_PACKAGE, "ai.onnx.Scan").snapshot), request, Device())
    tensors |= {name: each.tensor for name, each in plan.intermediates.items()}
    given = {name: 4 * int(numpy.prod(each.shape)) for name, each in tensors.items()}
    given |= {"initial_state": encoded(state), "scan_input": encoded(rows)}
    passes = [{"wgsl": s.wgsl, "bindings": [*s.bindings.values()], "workgroups": s.workgroups} for s in plan.steps]
    returned = page.evaluate("run", {"given": given, "steps": passes, "wanted": ["final_state", "scan_output"]})
    last, result = (numpy.frombuffer(base64.b64decode(each), "float32") for each in returned)
    order = -1 if reverse else 1
    numpy.testing.assert_array_equal(last, values.sum(0))
    numpy.testing.assert_array_equal(result.reshape(rows.shape), (state + rows[::order].cumsum(0))[::order])


@pytest.mark.parametrize("pattern", CALLS)
def test_each_skeleton_compiles_as_a_package_and_in_python(page, tmp_path, pattern):
    case, names = case_of(pattern), {}
    ((_, in_package),) = shaders_for(started(tmp_path, case, as_package=True), case, Device())
    exec(skeleton(case.op, signature_of(case.op, [case]), "wgsl"), names)
    assert [page.evaluate("complaint", each) for each in (in_package, names["SHADER"])] == [None, None]


@pytest.mark.webgpu
def test_a_barrier_that_some_threads_may_miss_passes_on_wgpu_and_fails_here(page, tmp_path):
    case = case_of("elementwise")
    package = started(tmp_path, case, as_package=True).selector
    (shader,) = tmp_path.rglob("*.wgsl.jinja")
    shader.write_text(
        shader.read_text().replace("    if i <", "    if thread < 256u { workgroupBarrier(); }\n    if i <")
    )
    kernel = kernel_of(package, case.op)
    assert judge_case(case, kernel, device="webgpu").status == "passed"
    ((_, wgsl),) = shaders_for(kernel, case, Device())
    assert "must only be called from uniform control flow" in page.evaluate("complaint", wgsl)
