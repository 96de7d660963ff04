"""Reading a WebGPU package and planning its calls. The devices are only described, so no shader runs here."""

import struct

import pytest
from packaged import kernel_of, step, uniform, variant, write_package
from support import make_case

from opgauge import OpgaugeError
from opgauge.kernels.selection import KernelSet
from opgauge.kernels.webgpu.alternatives import alternatives
from opgauge.kernels.webgpu.package import PackageError, package_of
from opgauge.kernels.webgpu.planning import plan_call
from opgauge.kernels.webgpu.scope import Request, Tensor
from opgauge.records.errors import Unjudgeable
from opgauge.records.job import Job, Settings
from opgauge.wgsl._device import Device
from opgauge.workers.backlog import Backlog

LEAST = Device()
FULL = Device(features=frozenset({"subgroups", "shader-f16"}), adapter_info={"subgroupMinSize": 32})
MATRICES = "chromium-experimental-subgroup-matrix"


def plan(package, size=8, dtype="float32", device=LEAST, **request):
    tensors = dict.fromkeys("xy", Tensor((size,), dtype))
    return plan_call(package_of(kernel_of(package).snapshot), Request(tensors=tensors, **request), device)


@pytest.mark.parametrize(
    ("size", "device", "chosen"),
    [
        (7, LEAST, "first_of_equals"),
        (8, LEAST, "fours"),
        (8, FULL, "lanes"),
        (4, LEAST, "evens"),
        (6, LEAST, "evens"),
        (1, LEAST, "last_resort"),
    ],
)
def test_the_variant_is_chosen_as_the_loader_would(tmp_path, size, device, chosen):
    write_package(
        tmp_path,
        variant("first_of_equals", when=["count > 1"]),
        variant("second_of_equals", when=["count > 1"]),
        variant("evens", priority=1, when=["count % 2 == 0"], supersededBy=["fours"]),
        variant("fours", priority=2, when=["count % 4 == 0"], demoteWhen=["count < 8"]),
        variant("lanes", priority=3, requires={"features": ["subgroups"], "subgroupMinSize": 16}),
        variant("only_truthy", priority=9, when=["count"]),
        variant("failing_clause", priority=9, when=["numel(shapes.z) > 0"]),
        variant("last_resort", priority=9, demoteWhen=["true"]),
        derive={"count": "numel(shapes.x)"},
    )
    assert plan(tmp_path, size, device=device).variant == chosen


def test_a_superseded_variant_cannot_be_pinned(tmp_path):
    write_package(tmp_path, variant("new", priority=1, when=["shapes.x[0] > 4"]), variant("old", supersededBy=["new"]))
    assert plan(tmp_path, 4, variant="old").variant == "old"
    with pytest.raises(NotImplementedError, match="superseded by new"):
        plan(tmp_path, 5, variant="old")


@pytest.mark.parametrize(
    ("needs", "lack"),
    [
        ({"requires": {"features": ["subgroups"]}}, "the feature subgroups"),
        ({"requires": {"subgroupMatrixConfigs": [{"M": 8}]}}, f"the feature {MATRICES}"),
        ({"requires": {"limits": {"maxComputeWorkgroupSizeX": 1024}}}, "a maxComputeWorkgroupSizeX of 1,024"),
        ({"requires": {"subgroupMinSize": 16}}, "a subgroupMinSize of 16"),
        ({"when": ["f16Ok(dtypes.T)"]}, "the feature shader-f16"),
        ({"when": ["device.features.has('subgroups')"]}, "the feature subgroups"),
        (
            {"passes": [step(bindings=[{"name": f"x{at}", "arg": "x"} for at in range(9)])]},
            "a maxStorageBuffersPerShaderStage of 9",
        ),
    ],
)
def test_what_the_device_lacks_is_named(tmp_path, needs, lack):
    write_package(tmp_path, variant("needy") | needs, variant("other", when=["ranks.x == 2"]))
    with pytest.raises(Unjudgeable, match=f"needs {lack} for this case"):
        plan(tmp_path, dtype="float16")


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        ({"size": 3}, r"even: `shapes.x\[0\] % 2 == 0` is not true"),
        ({"dtype": "uint8"}, "takes `x` as float32 or .*, not as uint8"),
        ({"attrs": {"mode": 2}}, "takes 0 or 1 for `mode`, not 2"),
        ({"attrs": {"other": 2}}, "no attribute `other`"),
    ],
)
def test_a_call_that_the_manifest_rules_out_is_declined_with_the_cause(tmp_path, call, cause):
    attributes = {"attributes": {"mode": {"default": 0}}, "attributeConstraints": {"mode": {"values": [0, 1]}}}
    write_package(tmp_path, variant("even", when=["shapes.x[0] % 2 == 0"]), **attributes)
    with pytest.raises(NotImplementedError, match=cause):
        plan(tmp_path, **call)


def test_values_are_derived_in_order_from_the_manifest_to_the_pass(tmp_path):
    last = step(derive={"body": "[a, b, c, tunables.THREADS, T, derive.a] | join(' ')"})
    own = variant("v", last, derive={"c": "b + tunables.THREADS"}, tunables={"THREADS": {"default": 32}})
    write_package(tmp_path, own, derive={"a": "numel(shapes.x) / 2", "b": "a + tunables.THREADS"})
    assert "{ 4 68 100 32 f32 4 }" in plan(tmp_path).steps[0].wgsl
    assert "{ 4 5 6 1 f32 4 }" in plan(tmp_path, tunables={"THREADS": 1}).steps[0].wgsl


def test_bindings_are_declared_in_order_and_uniforms_are_padded(tmp_path):
    fields = [{"name": "count", "type": "i32", "value": "-shapes.x[0]"}, {"name": "gain", "type": "f32", "value": 0.5}]
    bindings = ["wide", "y", {"scratch": "t", "buffer": "read-only-storage", "length": "$n"}, "params"]
    write_package(
        tmp_path,
        variant("v", step() | {"bindings": bindings}, intermediates=[{"id": "t", "dtype": "uint8", "shape": "[n]"}]),
        derive={"vector": "'vec4<' ~ dtypes.T ~ '>'", "n": 3},
        bindings={"wide": {"arg": "x", "name": "x4", "elementType": "$vector"}, "params": {"struct": fields}},
    )
    (only,) = plan(tmp_path, dtype="float16", device=FULL).steps
    assert only.wgsl.splitlines()[:6] == [
        "enable f16;",
        "struct Params { count: i32, gain: f32, _pad0: u32, _pad1: u32 };",
        "@group(0) @binding(0) var<storage, read> x4: array<vec4<f16>>;",
        "@group(0) @binding(1) var<storage, read_write> y: array<f16>;",
        "@group(0) @binding(2) var<storage, read> t: array<u32, 3u>;",
        "@group(0) @binding(3) var<uniform> params: Params;",
    ]
    assert only.bindings == {"x4": "x", "y": "y", "t": "t", "params": struct.pack("<if8x", -8, 0.5)}


@pytest.mark.parametrize(
    ("dispatch", "grids"),
    [
        ({"x": "shapes.x[0]", "z": 2}, [(8, 1, 2)]),
        ({"threads": 129, "workgroupSize": 64}, [(3, 1, 1)]),
        ({"workgroups": "DISPATCH_FOLD_WIDTH + 1"}, [(65535, 2, 1)]),
        ({"x": 4, "y": "shapes.x[0] - 8"}, []),
    ],
)
def test_a_dispatch_is_folded_and_an_empty_one_is_left_out(tmp_path, dispatch, grids):
    write_package(tmp_path, variant("v", step(dispatch=dispatch)))
    assert [each.workgroups for each in plan(tmp_path).steps] == grids


def test_nested_repeats_count_their_rounds(tmp_path):
    counted = step() | {"bindings": ["y", uniform(count="repeat.stage", at="repeat.index", of="repeat.stage_count")]}
    inner = {"repeat": {"count": "repeat.stage + 1", "index": "round"}, "passes": [counted]}
    write_package(tmp_path, variant("v", {"repeat": {"count": 2, "index": "stage"}, "passes": [inner]}))
    rounds = [struct.unpack("<3I4x", each.bindings["params"]) for each in plan(tmp_path).steps]
    assert rounds == [(0, 0, 2), (1, 0, 2), (1, 1, 2)]


def test_a_family_stands_for_a_variant_in_each_cell(tmp_path):
    member = variant("{kind}_{width}", priority="{width}", when=["dtypes.T == '{kind}'", "{more}"])
    axes = {
        "type": [{"$key": name, "kind": name, "more": []} for name in ("f32", "i32")],
        "size": [{"$key": "one", "width": 1}, {"$key": "four", "width": 4}],
    }
    narrowed = {"type": "f32", "size": "four", "more": ["shapes.x[0] % 4 == 0"]}
    family = {"axes": axes, "cases": [narrowed], "exclude": [{"type": "i32", "size": "four"}], "variants": [member]}
    write_package(tmp_path, family)
    chosen = [plan(tmp_path, *call).variant for call in [(8, "float32"), (7, "float32"), (8, "int32")]]
    assert chosen == ["f32_4", "f32_1", "i32_1"]


def test_an_include_shares_its_variables(tmp_path):
    files = {"each.wgsl.jinja": '{% include "parts/a.jinja" %}\n// {{ n }}', "parts/a.jinja": "{% set n = 2 %}\n"}
    assert plan(write_package(tmp_path, files=files)).steps[0].wgsl == "// 2"


@pytest.mark.parametrize(
    ("faulty", "cause"),
    [
        (step(id="p", derive={"body": "bodi"}), "variant `v`: pass `p`: `body`: `bodi` is not defined"),
        (step(count="-1"), "`params.count` is -1, which is no u32"),
        (step(dispatch={"x": "shapes.x[0] / 3"}), "its dispatch is 2.66.*, and must be a whole number"),
        (step(shader="bad.jinja"), "bad.jinja: line 2: .* characters and list items"),
        ({"repeat": {"count": 10**9, "index": "i"}, "passes": [step()]}, "more than 16,384 times"),
    ],
)
def test_a_fault_in_the_chosen_variant_names_its_place(tmp_path, faulty, cause):
    write_package(tmp_path, variant("v", faulty), files={"bad.jinja": "\n{{ range(10 ** 9) }}"})
    with pytest.raises(PackageError, match=cause):
        plan(tmp_path)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"variants": [variant("v", priorty=1)]}, r"unknown field `priorty` - at `\$.variants\[0\]`"),
        ({"variants": [variant("v"), variant("v")]}, "two variants have the id `v`"),
        ({"variants": [variant("v", supersededBy=["w"])]}, "supersededBy `w`"),
        ({"variants": [variant("v", step(bindings=["z"]))]}, "it binds `z`, which is no input"),
        ({"variants": [variant("v", step(shader="../../outside.jinja"))]}, "has no template ../../outside.jinja"),
        ({"variants": [{"cases": [{"n": n} for n in range(2001)], "variants": [{"id": "v{n}"}]}]}, "2,000 variants"),
        ({"typeConstraints": {"T": ["float64"]}}, "'float64' is not one of the dtypes"),
        ({"inputs": {"x": {"dtype": "int64", "storage": "int32"}}}, "needs `narrowing`"),
        ({"files": {"each.wgsl.jinja": '{% include "each.wgsl.jinja" %}'}}, "includes itself"),
        ({"files": {"large.wgsl": " " * 2**23}}, "past the limit of 1,000 files and 8,388,608 bytes"),
        ({"files": {"manifest.json": '{"name": '}}, "manifest.json"),
    ],
)
def test_an_invalid_package_is_refused_with_the_cause(tmp_path, changes, cause):
    (tmp_path / "outside.jinja").write_text("")
    with pytest.raises(OpgaugeError, match=cause):
        kernel_of(write_package(tmp_path, **changes))


def test_a_digest_that_differs_is_a_notice_and_another_format_is_refused(tmp_path, caplog):
    folder = write_package(tmp_path, files={"test.json": {}}) / "build/webgpu"
    before = kernel_of(tmp_path)
    assert not caplog.text
    (folder / "each.wgsl.jinja").write_text("// edited")
    (folder / "test.json").rename(folder / "new.jinja")
    assert (plan(tmp_path).steps[0].wgsl, kernel_of(tmp_path).digest != before.digest) == ("// edited", True)
    for notice in ("does not match for each.wgsl.jinja", "no digest for new.jinja", "but no file for test.json"):
        assert notice in caplog.text
    (folder / "metadata.json").write_text('{"webgpu": {"manifestSpec": "3.0"}}')
    with pytest.raises(OpgaugeError, match=r"manifestSpec is '3\.0'"):
        kernel_of(tmp_path)


def test_a_package_goes_by_its_root_its_build_folder_or_a_folder_above(tmp_path):
    mine = write_package(tmp_path / "me" / "mine")
    write_package(tmp_path / "them" / "theirs")
    assert len({kernel_of(each) for each in (mine, mine / "build/webgpu", mine.parent)}) == 1
    assert [each.name for each in KernelSet(tmp_path).assign(["ai.onnx.Neg"])["ai.onnx.Neg"]] == ["mine", "theirs"]


def test_a_suffix_pins_a_variant_and_tunables(tmp_path):
    kernel = kernel_of(f"{write_package(tmp_path / 'neg')}# THREADS = 8, plain")
    assert (kernel.name, kernel.variant, kernel.tunables) == ("neg#plain,THREADS=8", "plain", (("THREADS", 8),))
    with pytest.raises(OpgaugeError, match="no variant named 'plane'; it has plain"):
        kernel_of(f"{tmp_path / 'neg'}#plane")


def test_a_large_space_is_swept_one_tunable_at_a_time(tmp_path):
    kernel = kernel_of(write_package(tmp_path, tunables={name: {"default": 0} for name in "AB"}))

    def settings(count):
        space = tuple((name, tuple(range(count))) for name in ("A", "B", "UNKNOWN"))
        return [each.tunables for each in alternatives(kernel, space, all_variants=False)]

    assert settings(2) == [(("B", 1),), (("A", 1),), (("A", 1), ("B", 1))]
    assert settings(17) == [((name, value),) for name in "AB" for value in range(1, 17)]


def test_a_packages_settings_share_a_worker_but_are_dropped_apart(tmp_path):
    write_package(tmp_path)
    case = make_case("ai.onnx.Neg", "((T([8], f32),), {})")
    settings = Settings(seed=0, timing=False)
    jobs = [Job(case=case, kernel=kernel_of(f"{tmp_path}#THREADS={count}"), settings=settings) for count in (1, 2, 4)]
    backlog = Backlog(jobs)
    assert backlog.drop(jobs[1].kernel) == [jobs[1]]
    assert (backlog.take(after=None), backlog.has(jobs[0].kernel)) == (jobs[0], True)
    assert (backlog.take(after=jobs[0]), bool(backlog)) == (jobs[2], False)
