"""What is recorded can be judged."""

import json

import pytest
import torch
import transformers
from support import judge_case, opgauge

import opgauge as api
from opgauge.records.kernel import Kernel
from opgauge.tracing.models import Workload, record_model

SMALL = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
CONFIGS = {
    "llama": SMALL | {"vocab_size": 50, "num_key_value_heads": 2},
    "mixtral": SMALL | {"vocab_size": 50, "num_key_value_heads": 2, "num_local_experts": 4},
    "bert": SMALL | {"vocab_size": 50, "attention_probs_dropout_prob": 0.0},
    "opt": SMALL | {"vocab_size": 50, "ffn_dim": 48, "word_embed_proj_dim": 32, "layerdrop": 0.5},
    "vit": SMALL | {"image_size": 32},
}


def not_passed(cases, device="cpu"):
    outcomes = ((case, judge_case(case, Kernel(name="aten"), device=device)) for case in cases)
    return [f"{case.op} {case.args[:200]}: {each.message[:200]}" for case, each in outcomes if each.status != "passed"]


def test_a_backward_pass_is_recorded_on_the_thread_that_its_device_gives_it(device):
    x = torch.ones(3, device=device, requires_grad=True)
    with api.trace("net") as recording:
        x.tanh().sum().backward()
    assert "aten.tanh_backward.default" in {case.op for case in recording.cases}


def test_a_block_records_strides_counts_and_the_backward_pass(tmp_path, caplog):
    x = torch.ones(3, 4, requires_grad=True)
    with api.trace("net") as recording:
        (x.T.relu() + x.T.relu() + torch.ones(3)).sum().backward()
        x.detach().to_sparse().abs()
    x.tanh()
    recording.save(tmp_path / "net.csv")
    cases = {case.op: case for case in api.load_cases(tmp_path / "net.csv")}
    relu = cases["aten.relu.default"]
    assert (relu.args, relu.calls) == ("((T([4, 3], f32, stride=(1, 4)),), {})", (("net", 2),))
    assert "'device': 'cuda'" in cases["aten.ones.default"].args
    assert "aten.threshold_backward.default" in cases
    assert "aten.tanh.default" not in cases
    assert "aten.abs.default (1)" in caplog.text


def test_a_script_is_recorded_and_a_failure_spares_the_last_recording(tmp_path):
    (tmp_path / "net.py").write_text(
        "import sys, torch\nprint('hi')\ntorch.ones(int(sys.argv[1])).tanh()\n1 / int(sys.argv[1])"
    )
    assert opgauge("trace", "net.py", "--", "5", cwd=tmp_path).stdout == ""
    assert opgauge("trace", "net.py", "--", "0", cwd=tmp_path).returncode == 2
    for name, size in (("net.jsonl", 5), ("net-partial.jsonl", 0)):
        assert api.load_cases(tmp_path / name, ops="tanh")[0].args == f"((T([{size}], f32),), {{}})"


@pytest.mark.parametrize(
    ("kind", "mode"),
    [
        ("mixtral", "train"),
        ("llama", "infer"),
        ("llama", "decode"),
        *((each, "train") for each in ("bert", "opt", "vit")),
    ],
)
def test_a_model_on_fake_tensors_gives_cases_that_aten_passes(tmp_path, kind, mode):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": kind, **CONFIGS[kind]}))
    workload = Workload(mode=mode, batch=2, length=8, dtype="bfloat16")
    cases = record_model("transformers", str(tmp_path), workload, kind).cases
    assert any("backward" in case.op for case in cases) == (mode == "train")
    assert any("[2, 1, 32], bf16" in case.args for case in cases) == (mode == "decode" or kind == "vit")
    trouble = not_passed(cases, "cuda" if torch.cuda.is_available() else "cpu")
    assert not trouble, "\n".join(trouble)


@pytest.mark.parametrize("mode", ["train", "infer"])
def test_fake_tensors_reach_the_attention_that_real_ones_do(tmp_path, device, mode):
    if device == "cpu" and torch.cuda.is_available():
        pytest.skip("the fake tensors would be the GPU's")
    config = transformers.LlamaConfig(**CONFIGS["llama"] | {"hidden_size": 256})
    config.save_pretrained(tmp_path)
    faked = record_model("transformers", str(tmp_path), Workload(mode=mode, batch=2, length=64, dtype="bfloat16"), "")
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).to(device)
    tokens = torch.ones(2, 64, dtype=torch.int64, device=device)
    with api.trace() as real, torch.set_grad_enabled(mode == "train"):
        model(tokens, labels=tokens, use_cache=False).loss.backward() if mode == "train" else model(tokens)
    found, expected = (
        [(case.op, case.args, case.count) for case in each.cases if "attention" in case.op] for each in (faked, real)
    )
    assert found == expected != []


def calls_of(recording):
    return {(case.op.removeprefix("aten."), case.args): case.count for case in recording.cases}


def test_values_are_never_read_and_equal_numbers_stay_apart():
    class Unprintable(torch.Tensor):
        def __repr__(self):
            raise AssertionError("a value was formatted")

    x = torch.ones(2).as_subclass(Unprintable)
    numbers = [1, 1.0, True, 0.0, -0.0, float("nan")]
    with api.trace() as recording:
        for number in [*numbers, float("nan")]:
            x.mul(number)
    found = {args: count for (op, args), count in calls_of(recording).items() if op == "mul.Tensor"}
    assert found == {f"((T([2], f32), {each}), {{}})": 1 + (each != each) for each in numbers}


def test_inference_mode_gives_the_operators_that_do_the_work():
    layer, x = torch.nn.Linear(8, 4, bias=False), torch.ones(2, 3, 8)[:, -1:]
    found = []
    for mode in (torch.no_grad, torch.inference_mode):
        with api.trace() as recording, mode():
            layer(x).softmax(-1)
        found.append(calls_of(recording))
    assert found[0] == found[1]
    assert {"mm.default", "_softmax.default"} <= {op for op, _ in found[1]}


def test_compiled_code_and_control_flow_run_eagerly_and_keep_their_gradients(caplog):
    from torch.nn.attention.flex_attention import flex_attention

    x, weight = torch.ones(1, 1, 4, 16), torch.ones(16, requires_grad=True)
    with api.trace() as recording:
        torch.compile(lambda x: x.tanh(), fullgraph=True)(x)
        torch.cond(x.sum() > 0, lambda x: x.sin() * weight, lambda x: x.cos(), (x,)).sum().backward()
        _, looped = torch.while_loop(lambda i, x: i < 3, lambda i, x: (i + 1, x.exp2()), (torch.tensor(0), x))
        attended = flex_attention(x, x, x)
    counts = {op: count for (op, _), count in calls_of(recording).items()}
    assert [counts.get(f"{op}.default") for op in ("tanh", "sin", "cos", "exp2")] == [1, 1, None, 3]
    assert torch.allclose(weight.grad, 4 * torch.ones(16).sin())
    assert looped.max() == 16
    assert torch.allclose(attended, x)
    assert "higher_order.flex_attention (1)" in caplog.text
    graphs = []
    torch.compile(lambda x: x + 1, backend=lambda graph, _: graphs.append(graph) or graph)(x)
    assert len(graphs) == 1


def test_a_custom_operator_is_recorded_with_the_calls_inside_it(caplog):
    @torch.library.custom_op("traced::scaled", mutates_args=())
    def scaled(x: torch.Tensor, by: float) -> torch.Tensor:
        return x * by

    x = torch.ones(3)
    with api.trace() as recording:
        assert scaled(x, 2.5).tolist() == [2.5] * 3
    assert calls_of(recording) == {
        (op, "((T([3], f32), 2.5), {})"): 1 for op in ("mul.Tensor", "traced.scaled.default")
    }
    assert "traced.scaled.default" in caplog.text


def test_a_dtensor_gives_the_shapes_of_its_shard(caplog):
    from torch.distributed.tensor import DTensor, Replicate, Shard, init_device_mesh
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", rank=0, world_size=4, store=FakeStore())
    try:
        mesh = init_device_mesh("cpu", (4,))
        rows = DTensor.from_local(torch.ones(2, 6), mesh, [Shard(0)])
        whole = DTensor.from_local(torch.ones(6, 3), mesh, [Replicate()])
        with api.trace() as recording:
            (rows @ whole).full_tensor()
    finally:
        torch.distributed.destroy_process_group()
    products = {call: count for call, count in calls_of(recording).items() if call[0] == "mm.default"}
    assert products == {("mm.default", "((T([2, 6], f32), T([6, 3], f32)), {})"): 1}
    assert all(case.op.startswith("aten.") for case in recording.cases)
    assert "all_gather" in caplog.text


def test_loading_is_left_out_and_generating_is_recorded(tmp_path):
    transformers.LlamaForCausalLM(transformers.LlamaConfig(**CONFIGS["llama"])).save_pretrained(tmp_path)
    with api.trace() as recording:
        model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
        torch.nn.Linear(3, 3)
        assert recording.cases == []
        with torch.inference_mode():
            model.generate(torch.ones(1, 5, dtype=torch.int64), min_new_tokens=3, max_new_tokens=3)
    head = "mm.default", "((T([1, 32], f32), T([32, 50], f32, stride=(1, 32))), {})"
    assert calls_of(recording)[head] == 3


def test_a_speech_model_decodes_without_running_its_encoder(tmp_path):
    sizes = {f"{part}_{name}": 2 for part in ("encoder", "decoder") for name in ("layers", "attention_heads")}
    transformers.WhisperConfig(d_model=16, max_target_positions=12, **sizes).save_pretrained(tmp_path)
    workload = Workload(mode="decode", batch=2, length=512, dtype="float32")
    cases = record_model("transformers", str(tmp_path), workload, "whisper").cases
    attention = [case.args for case in cases if "attention" in case.op]
    assert [("T([2, 2, 12, 8]" in each, "T([2, 2, 1500, 8]" in each) for each in attention] == [(1, 0), (0, 1)]
    assert not any("convolution" in case.op for case in cases)


@pytest.mark.parametrize("arguments", [["absent.py"], ["timm:"], ["transformers:bert", "--out", "a.xlsx"]])
def test_bad_usage_is_refused_before_anything_runs(tmp_path, arguments):
    done = opgauge("trace", *arguments, cwd=tmp_path)
    assert (done.returncode, "Traceback" in done.stderr) == (2, False)
