"""The WebGPU runtime, with real shaders on whatever adapter there is: lavapipe in CI."""

import re
import shlex
from pathlib import Path

import pytest
from support import json_rows, judge, opgauge, runtime, write_kernel, write_trace

from opgauge import load_cases, run
from opgauge.workers import process

pytestmark = pytest.mark.webgpu

ROOT = Path(__file__).parents[1]
NEG = ("ai.onnx.Neg", "((T([2048], f32),), {})")
BUFFERS = """
@group(0) @binding(0) var<storage, read_write> x: array<f32>;
@group(0) @binding(1) var<storage, read_write> y: array<f32>;
"""
MAIN = "@compute @workgroup_size(64) fn main(@builtin(global_invocation_id) id: vec3<u32>)"
RIGHT = BUFFERS + MAIN + "{ y[id.x] = -x[id.x]; }"


def run_shader(shader, *, options="workgroups=32", before="", case=NEG, **settings):
    body = f"y = wgsl.empty(x.shape, x.dtype)\nnames = dict(x=x, y=y)\n{before}\n"
    body += f"wgsl.dispatch({shader!r}, names, {options})\nreturn y"
    return judge(*case, "x", body, prelude="from opgauge import wgsl", device="webgpu", **settings)


def test_a_pass_is_timed_against_the_floor_with_no_speedup():
    timing = run_shader(RIGHT, timing=True).timing
    assert (timing.baseline_s, timing.speedup, timing.verdict) == (None, None, None)
    assert set(timing.samples) == {"kernel", "floor"}
    assert timing.nbytes == 2 * 4 * 2048


def test_every_timed_call_is_checked():
    # A timed call is planned twice: for its time, and for its outputs. This spoils both plans of the third.
    before = "calls = globals()['calls'] = globals().get('calls', 0) + 1"
    outcome = run_shader(RIGHT, before=before, options="workgroups=31 if calls in (7, 8) else 32", timing=True)
    assert "wrong in 1 of 9 timed calls; in call 3" in outcome.message


@pytest.mark.parametrize(
    ("statements", "check"),
    [
        ("y[id.x] = x[id.x];", "values"),
        ("if id.x < 2047u { y[id.x] = -x[id.x]; }", "values"),
        ("y[id.x] -= x[id.x];", "values"),
        ("x[id.x] = -x[id.x]; y[id.x] = x[id.x];", "mutation"),
    ],
    ids=["no negation", "dropped tail", "relies on a zeroed output", "writes its input"],
)
def test_a_wrong_shader_fails_the_same_checks(statements, check):
    outcome = run_shader(f"{BUFFERS}{MAIN} {{ {statements} }}")
    assert (outcome.status, outcome.check) == ("wrong", check), outcome.message


def test_scratch_can_be_zeroed_and_dispatches_run_in_order():
    shader = f"{BUFFERS}@group(1) @binding(0) var<storage, read_write> t: array<f32>;\noverride sign: f32 = 1.0;\n"
    shader += f"{MAIN} {{ y[id.x] = t[id.x] * sign; }}\n{MAIN.replace('main', 'first')} {{ t[id.x] += x[id.x]; }}"
    before = (
        f"names['t'] = wgsl.zeros(x.shape, 'float32')\nwgsl.dispatch({shader!r}, names, workgroups=32, entry='first')"
    )
    outcome = run_shader(shader, before=before, options="workgroups=(32, 1), overrides={'sign': -1}")
    assert outcome.status == "passed", outcome.message


# Each reads memory that it never wrote, and then dirties it for the next workgroup.
RELIES_ON_ZEROS = {
    "array": f"""
        var<workgroup> seen: array<f32, 64>;
        {MAIN} {{ y[id.x] = seen[id.x % 64u] - x[id.x]; seen[id.x % 64u] = 5.0; }}""",
    "atomic, through a function, with the index already asked for": """
        /* var<workgroup> /* nested */ decoy: f32; */
        var<workgroup> arrived: atomic<u32>; // fn main() {
        fn arrive() -> u32 { atomicAdd(&arrived, 1u); workgroupBarrier(); return atomicLoad(&arrived); }
        @compute @workgroup_size(8, 8,)
        fn main(@builtin(workgroup_id) w: vec3u, @builtin(local_invocation_index) k: u32,) {
            y[w.x * 64u + k] = f32(arrive() - 64u) - x[w.x * 64u + k];
        }""",
    "nested types, with builtins in a struct": """
        const SIDE = 1u << 3u;
        alias Row = array<vec2<f32>, SIDE>;
        struct Shared { counts: array<atomic<i32>, (1 << 6)>, @size(512) tile: array<Row, SIDE>, flag: bool, }
        struct Ids { @builtin(global_invocation_id) id: vec3<u32>, @builtin(local_invocation_index) k: u32 }
        var<workgroup> all: Shared;
        var<workgroup> never_used: array<f32, 1000000>;
        @workgroup_size(SIDE * SIDE) @compute fn main(ids: Ids) {
            let old = all.tile[ids.k / SIDE][ids.k % SIDE].y + f32(atomicAdd(&all.counts[ids.k], 3)) + f32(all.flag);
            workgroupBarrier();
            all.tile[ids.k / SIDE][ids.k % SIDE] = vec2(7.0);
            all.flag = true;
            y[ids.id.x] = old - x[ids.id.x];
        }""",
}


@pytest.mark.parametrize("name", RELIES_ON_ZEROS)
def test_workgroup_memory_starts_at_zero(name):
    outcome = run_shader(BUFFERS + RELIES_ON_ZEROS[name])
    assert outcome.status == "passed", outcome.message


def test_without_our_zeroing_that_test_would_fail(monkeypatch):
    if runtime("webgpu")._adapter.info["adapter_type"] != "CPU":
        pytest.skip("a GPU's workgroup memory may hold zeros by chance")
    monkeypatch.setattr(
        "opgauge.runtimes.webgpu.adapter.with_zeroed_workgroup_memory", lambda outline, _: outline.source
    )
    assert run_shader(BUFFERS + RELIES_ON_ZEROS["array"] + "// uncached").status == "wrong"


def test_enable_subgroups_is_accepted():
    outcome = run_shader(f"enable f16, subgroups;{BUFFERS}{MAIN} {{ y[id.x] = -x[id.x] * subgroupMax(1.0); }}")
    assert outcome.status == "passed", outcome.message


@pytest.mark.parametrize(
    ("shader", "options", "words"),
    [
        (RIGHT.replace("-x", "-z"), "workgroups=32", r"does not compile(.|\n)*`z`(.|\n)*wgsl:4:"),
        (RIGHT[:-1], "workgroups=32", "does not compile"),
        ("", "workgroups=32", "no @compute function named `main`"),
        (RIGHT.replace("(64)", "(4096)"), "workgroups=32", "does not compile(.|\n)*4096"),
        (RIGHT.replace("y", "out").replace("arraout", "array"), "workgroups=32", "uses `out`, but the bindings are"),
        (RIGHT, "workgroups=2**31", "max-compute-workgroups-per-dimension"),
        (RIGHT, "workgroups=1.5", "TypeError|workgroups must be"),
    ],
)
def test_a_bad_shader_or_plan_is_an_error_that_names_the_cause(shader, options, words):
    outcome = run_shader(shader, options=options)
    assert outcome.status == "error"
    assert re.search(words, outcome.message), outcome.message


def test_a_case_past_the_adapters_limits_is_skipped(monkeypatch):
    monkeypatch.setitem(runtime("webgpu")._adapter.limits, "max-storage-buffer-binding-size", 4096)
    outcome = run_shader(RIGHT)
    assert outcome.status == "skipped"
    assert "8,192 bytes is past the limit" in outcome.message


def test_a_kernel_for_another_device_says_so():
    assert "returns buffers" in judge(*NEG, "x", "return torch.zeros(x.shape)", device="webgpu").message
    declined = judge(*NEG, "x", "return wgsl.empty(x.shape, 'float32')", prelude="from opgauge import wgsl")
    assert (declined.status, "--device webgpu" in declined.message) == ("declined", True)


def test_a_driver_that_cuts_loops_short_is_named():
    counting = "var n = 0.0; for (var h = id.x + 1u; h != 0u && n < 70000.0; h = h * 1664525u | 1u) { n += 1.0; }"
    outcome = run_shader(f"{BUFFERS}{MAIN} {{ {counting} y[id.x] = n - 70000.0 - x[id.x]; }}")
    assert outcome.status == "passed" or "ends a shader's loops after 65,535" in outcome.message


def test_that_driver_is_not_blamed_for_a_shader_whose_loops_are_short():
    outcome = run_shader(f"{BUFFERS}{MAIN} {{ for (var i = 0; i < 900; i++) {{ y[id.x] = x[id.x]; }} }}")
    assert (outcome.status, "loops" in outcome.message) == ("wrong", False)


@pytest.mark.parametrize("ticks", [(0, 0), (0, 70), (90, 70)])
def test_timestamps_that_measure_nothing_are_no_time(monkeypatch, ticks):
    monkeypatch.setattr("opgauge.runtimes.webgpu.timing.Timestamps._read_ticks", lambda *_: ticks)
    outcome = run_shader(RIGHT, timing=True)
    assert (outcome.status, outcome.timing) == ("skipped", None)
    assert f"the timestamps {ticks[0]} and {ticks[1]}, which are no measurement; --no-timing" in outcome.message


def test_where_metal_would_be_opened_after_a_fork_the_worker_starts_anew(monkeypatch, tmp_path):
    with monkeypatch.context() as on_a_mac:
        on_a_mac.setattr("sys.platform", "darwin")
        assert [process.survives_fork(device) for device in ("cpu", "webgpu")] == [True, False]
    monkeypatch.setattr(process, "survives_fork", lambda _: False)
    body = "raise NotImplementedError(sys.orig_argv[4])"
    write_kernel(tmp_path / "k", body, folder="ai__onnx__Neg")
    trace = write_trace(tmp_path / "m.txt", *NEG)
    (result,) = run(
        load_cases(trace), kernels=tmp_path / "k", device="webgpu", edge=False, workers=1, out=tmp_path / "run"
    )
    assert (result.status, "import become_worker" in result.message) == ("declined", True), result.message


def test_a_lost_device_costs_one_result(tmp_path):
    body = f"""
        if x.size == 128:
            for each in gc.get_objects():
                if isinstance(each, wgpu.GPUDevice):
                    each.destroy()
        y = wgsl.empty(x.shape, x.dtype)
        wgsl.dispatch({RIGHT!r}, dict(x=x, y=y), workgroups=x.size // 64)
        return y
    """
    write_kernel(tmp_path / "k", body, folder="ai__onnx__Neg", prelude="import gc, wgpu\nfrom opgauge import wgsl")
    trace = write_trace(tmp_path / "m.txt", NEG[0], *(f"((T([{size}], f32),), {{}})" for size in (64, 128, 192)))
    opgauge("run", trace, "--kernels", tmp_path / "k", "--device", "webgpu", "--no-edge", "--out", tmp_path / "run")
    rows = json_rows("results", tmp_path / "run")
    assert [row["status"] for row in rows] == ["passed", "crashed", "passed"], rows[1]["message"]
    assert re.search("device (was|is) lost", rows[1]["message"]), rows[1]["message"]


def test_with_no_adapter_it_says_what_to_install(tmp_path):
    hidden = dict.fromkeys(["VK_DRIVER_FILES", "VK_ICD_FILENAMES"], str(tmp_path / "none.json"))
    done = opgauge("run", "--device", "webgpu", "--out", tmp_path, env=hidden)
    assert (done.returncode, "mesa-vulkan-drivers" in done.stderr) == (2, True), done.stderr


def test_a_peer_from_another_device_is_refused(tmp_path):
    done = opgauge("run", "--device", "webgpu", "--kernels", "onnxruntime", "--out", tmp_path)
    assert (done.returncode, "runs on cpu, not on webgpu" in done.stderr) == (2, True)


def test_the_manuals_example(tmp_path):
    page = (ROOT / "docs" / "guides" / "kernels.md").read_text()
    (kernel,) = (ROOT / "docs" / "example").glob("kernels/*/*.py")
    assert kernel.read_text() in page
    (command,) = re.findall(r"^opgauge (run docs/example.*)", page, re.MULTILINE)
    assert opgauge(*shlex.split(command), "--out", tmp_path, cwd=ROOT).returncode == 0
    recorded = [row for row in json_rows("results", tmp_path) if row["edge"] is None]
    assert [(row["status"], row["floor_s"] > 0) for row in recorded] == [("passed", True)] * 2
