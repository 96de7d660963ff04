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


@pytest.mark.parametrize("arguments", [["absent.py"], ["timm:"], ["transformers:bert", "--out", "a.xlsx"]])
def test_bad_usage_is_refused_before_anything_runs(tmp_path, arguments):
    done = opgauge("trace", *arguments, cwd=tmp_path)
    assert (done.returncode, "Traceback" in done.stderr) == (2, False)
