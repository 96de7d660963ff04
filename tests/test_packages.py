"""WebGPU packages in Hugging Face's format, judged with real shaders."""

import hashlib
import http.server
import re
import threading
from contextlib import contextmanager

import pytest
from packaged import judge_package, step, variant, write_package
from support import json_rows, opgauge

pytestmark = pytest.mark.webgpu
pytest.importorskip("onnx")

COMMIT = "c0" * 20
ON_HUB = "hf://kernels/someone/abs@v1"


def scratch(**more):
    return [{"id": "t", "dtype": "float32", "shape": "shapes.x", **more}]


@pytest.mark.parametrize(
    ("rounds", "is_zeroed", "status"), [(4, True, "passed"), (3, True, "wrong"), (4, False, "wrong")]
)
def test_repeated_passes_add_up_in_an_intermediate(tmp_path, rounds, is_zeroed, status):
    quarters = {"repeat": {"count": rounds, "index": "n"}, "passes": [step("t[i] -= x[i] / 4.0;", ["x", "t"])]}
    summed = variant("summed", quarters, step("y[i] = t[i];", ["t", "y"]), intermediates=scratch(zeroInit=is_zeroed))
    outcome = judge_package(write_package(tmp_path, summed), timing=True)
    assert (outcome.status, outcome.variant) == (status, "summed"), outcome.message


@pytest.mark.parametrize("dtype", ["f16", "i32", "i8"])
def test_a_type_variable_takes_each_of_its_dtypes(tmp_path, dtype):
    outcome = judge_package(write_package(tmp_path), f"((T([301], {dtype}),), {{}})")
    assert outcome.status == "passed", outcome.message


@pytest.mark.parametrize(
    ("op", "dtype", "x", "body"),
    [
        ("Not", "b8", {"dtype": "bool"}, "y[i] = 1u - x[i];"),
        ("Identity", "i16", {"dtype": "int16"}, "y[i] = (x[i] << 16u) >> 16u;"),
        ("Identity", "u8", {"dtype": "uint8", "layout": "packed"}, "y[i] = (x[i / 4u] >> (i % 4u * 8u)) & 255u;"),
        ("Identity", "i64", {"dtype": "int64"}, "y[i] = vec2(x[i].x, x[i].y);"),
    ],
)
def test_each_dtype_is_stored_as_the_loader_stores_it(tmp_path, op, dtype, x, body):
    ports = {"inputs": {"x": x}, "outputs": {"y": {"dtype": x["dtype"], "shape": "shapes.x"}}}
    write_package(tmp_path, variant("v", step(body)), name=op, **ports)
    outcome = judge_package(tmp_path, f"((T([301], {dtype}),), {{}})", op)
    assert outcome.status == "passed", outcome.message


@pytest.mark.parametrize(("narrowing", "status"), [("saturating", "passed"), ("checked", "declined")])
def test_a_value_too_large_for_its_storage_saturates_or_is_declined(tmp_path, narrowing, status):
    narrow = {"dtype": "int64", "storage": "int32"}
    ports = {"inputs": {"x": narrow | {"narrowing": narrowing}}, "outputs": {"y": narrow}}
    write_package(tmp_path, variant("v", step("y[i] = sign(x[i]);")), name="Sign", **ports)
    outcome = judge_package(tmp_path, f"((T([3], i64, values=[{2**32}, {-(2**40)}, 0]),), {{}})", "Sign")
    assert outcome.status == status, outcome.message


def test_an_empty_tensor_may_be_bound_as_vectors(tmp_path):
    vectors = {"arg": "x", "elementType": "vec4<f32>"}
    summed = variant("v", step("y[i] = 0.0; if params.count == 0 { y[i] = x[i].x; }", [vectors, "y"]))
    write_package(tmp_path, summed, name="ReduceSum", outputs={"y": {"dtype": "T"}})
    outcome = judge_package(tmp_path, "((T([2, 0], f32),), {})", "ReduceSum")
    assert outcome.status == "passed", outcome.message


def test_an_onnx_input_reaches_the_package_as_an_attribute_and_onnx_gives_the_shape(tmp_path):
    body = "'y[i] = 0.0; for (var r = 0u; r < ' ~ shapes.x[0] ~ '; r++) { y[i] += x[r * params.count + i]; }'"
    write_package(
        tmp_path,
        variant("columns", step(derive={"body": body}), when=["sameShape(attrs.axes, [0])"]),
        name="ReduceSum",
        outputs={"y": {"dtype": "T"}},
        attributes={"axes": {"default": []}, "keepdims": {"default": 1}},
    )
    statuses = [
        judge_package(tmp_path, f"((T([5, 70], f32), T([1], i64, values=[{axis}])), {{}})", "ReduceSum").status
        for axis in (0, 1)
    ]
    assert statuses == ["passed", "declined"]


def test_a_subgroup_has_the_size_that_the_manifest_is_told(tmp_path):
    shader = """{{ env.wgsl.resourceDeclarations }}
@compute @workgroup_size(256)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
  let lanes = subgroupAdd(1u);
  let is_told = lanes >= {{ device.adapterInfo.subgroupMinSize }} && lanes <= {{ device.adapterInfo.subgroupMaxSize }};
  y[id.x] = select(0.0, -x[id.x], is_told);
}
"""
    whole = step(shader="lanes.jinja", dispatch={"x": 1})
    lanes = variant("lanes", whole, priority=1, requires={"features": ["subgroups"]})
    write_package(tmp_path, variant("plain"), lanes, files={"lanes.jinja": shader})
    outcome = judge_package(tmp_path, "((T([256], f32),), {})")
    assert (outcome.status, outcome.variant) == ("passed", "lanes"), outcome.message


def test_subgroup_elect_is_true_in_the_first_active_invocation(tmp_path):
    body = "y[i] = -x[i]; if i % 4 > 0 { if subgroupElect() != (i == subgroupMin(i)) { y[i] = 0.0; } }"
    write_package(tmp_path, variant("elect", step(body), requires={"features": ["subgroups"]}))
    outcome = judge_package(tmp_path)
    assert outcome.status == "passed", outcome.message


@pytest.mark.parametrize(
    ("only", "status", "message"),
    [
        (variant("v", requires={"subgroupMatrixConfigs": [{}]}), "skipped", "chromium-experimental-subgroup-matrix"),
        (variant("v", when=["ranks.x == 2"]), "declined", "`ranks.x == 2` is not true"),
        (variant("v", step("y[i] = z;", id="p")), "error", "variant `v`, pass `p`"),
        (variant("v", step(count="nope", id="p")), "error", "`nope` is not defined"),
        (variant("v", step(count="numel(shapes.x) - 1")), "wrong", "1 of 300"),
    ],
)
def test_each_way_of_not_passing_has_its_status(tmp_path, only, status, message):
    outcome = judge_package(write_package(tmp_path, only))
    assert (outcome.status, message in outcome.message) == (status, True), outcome.message


@contextmanager
def hub_with(package, cache):
    """A stand-in for the Hub on loopback. Gives the environment for it, and the paths that were asked for."""
    asked = []

    class Hub(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            asked.append(self.path)
            found = re.fullmatch(f"/kernels/someone/abs/resolve/(?:v1|{COMMIT})/(.*)", self.path)
            body = (package / found[1]).read_bytes() if found else b""
            self.send_response(200 if found else 404)
            self.send_header("X-Repo-Commit", COMMIT)
            self.send_header("ETag", hashlib.sha256(body).hexdigest())
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            return body

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HUB_DISABLE_TELEMETRY": "1"}
        try:
            yield env | {"HF_HOME": str(cache), "HF_HUB_CACHE": str(cache), "NO_PROXY": "127.0.0.1"}, asked
        finally:
            server.shutdown()


def cases(name, size, **more):
    return {"cases": [{"name": name, "inputs": {"x": {"dtype": "float32", "shape": [size]}}}], **more}


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
    """One run of a folder of packages and of one on the Hub, with every variant and every setting."""
    root = tmp_path_factory.mktemp("packages")
    write_package(
        root / "folder" / "neg",
        variant("usual", priority=1),
        variant("broken", step("y[i] = x[i];")),
        variant("for_matrices", when=["ranks.x == 2"]),
        variant("for_chromium", requires={"features": ["subgroup-size-control"]}),
        tunables={"THREADS": {"default": 64}, "UNUSED": {"default": 0}},
        files={"bench.json": cases("swept", 300, tunableSpace={"THREADS": [32, 64], "UNUSED": [1]})},
    )
    files = {"test.json": cases("fetched", 7)}
    remote = write_package(root / "remote", variant("abs", step("y[i] = abs(x[i]);")), name="Abs", files=files)
    with hub_with(remote, root / "cache") as (env, asked):
        kernels = ["--kernels", "folder", "--kernels", ON_HUB, "--all-variants", "--sweep", "--no-edge"]
        done = opgauge("run", "folder", ON_HUB, *kernels, "--out", "run", cwd=root, env=env)
    assert done.returncode == 1, done.stdout + done.stderr
    return done, {row["kernel"]: row for row in json_rows("results", root / "run")}, asked


def test_every_eligible_variant_and_every_setting_that_matters_is_judged_once(swept):
    _, rows, _ = swept
    assert {name: (row["variant"], row["status"]) for name, row in rows.items()} == {
        "neg": ("usual", "passed"),
        "neg#THREADS=32": ("usual", "passed"),
        "neg#broken": ("broken", "wrong"),
        "neg#broken,THREADS=32": ("broken", "wrong"),
        "someone/abs@v1": ("abs", "passed"),
    }


def test_the_summary_names_the_variants_and_the_setting_that_won(swept):
    done, rows, _ = swept
    winner = "default" if rows["neg"]["kernel_s"] <= rows["neg#THREADS=32"]["kernel_s"] else "THREADS=32"
    assert re.search(rf"neg +\w{{8}} +usual +{winner} +4 .* swept", done.stdout), done.stdout
    assert "neg ran usual on 1." in done.stdout
    assert "neg#broken,THREADS=32" in rows["neg#broken,THREADS=32"]["reproduce"]


def test_a_package_on_the_hub_comes_from_one_commit_and_passes_its_digests(swept):
    done, _, asked = swept
    assert {path.rpartition("/")[2] for path in asked if COMMIT not in path} == {"metadata.json"}
    assert "digest" not in done.stderr
