"""`opgauge trace --modules` writes definitions that can be judged as they stand."""

import runpy
import sys
import textwrap

import click
import pytest
import torch
import transformers
from defined import cases_at, judge_files, troubles, write_python

from opgauge.cli.trace import trace_command
from opgauge.records.errors import OpgaugeError

SMALL = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 50}
SCRIPT = """
    import copy
    from dataclasses import dataclass
    from my_layers import Gate

    SHIFT = 0.5
    x = torch.randn(4, 6, 8, requires_grad=True)

    @dataclass
    class Settings:
        width: int
        note: str

    def shifted(x):
        return x + SHIFT

    class Block(nn.Module):
        def __init__(self, settings, activation=F.relu):
            super().__init__()
            self.weight = nn.Parameter(torch.empty(settings.width, settings.width))
            self.gate, self.activation, self.gain = Gate(settings.width), activation, 1.0

        def forward(self, x, *, rows, mask):
            x = self.gate(self.activation(shifted(x) @ self.weight)) * self.gain
            return (x[rows] + mask).softmax(-1)

    class Odd(nn.Module):
        def forward(self, x, function):
            return function(x)

    block = Block(Settings(8, NOTE), activation=F.gelu)
    block.weight.data.normal_()
    block.gain = 3.0
    block.gate.requires_grad_(False)
    mask = torch.full((4, 8), -math.inf).triu(5)
    for each in (block, copy.deepcopy(block)):
        each(x.transpose(0, 1), rows=torch.randint(2, 6, (40,)), mask=mask.expand(40, 4, 8))
    Odd()(x, lambda x: x)
"""
LAYERS = """
    class Gate(nn.Linear):
        def __init__(self, width):
            super().__init__(width, width)

        def forward(self, x):
            return x * super().forward(x).sigmoid()
"""
HOSTILE = '"""\nraise SystemExit\\'


@pytest.fixture
def trace(tmp_path, monkeypatch):
    """Runs the command in this process, and gives the folder that it writes."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "argv", list(sys.argv))

    def run(target, modules, *options):
        arguments = [str(target), "--modules", modules, "--out", str(tmp_path / "out"), *options]
        trace_command.main(arguments, standalone_mode=False)
        return tmp_path / "out"

    yield run
    sys.modules.pop("my_layers", None)


@pytest.fixture
def script(tmp_path):
    write_python(tmp_path / "project" / "my_layers.py", LAYERS)
    return write_python(tmp_path / "project" / "net.py", SCRIPT.replace("NOTE", repr(HOSTILE)))


def model(folder, kind, **settings):
    transformers.AutoConfig.for_model(kind, **SMALL, num_key_value_heads=2, **settings).save_pretrained(folder / kind)
    return f"transformers:{folder / kind}"


def stems(folder):
    return {file.stem for file in folder.glob("*.py")}


def test_each_construction_of_a_class_gets_a_definition(tmp_path, trace):
    out = trace(model(tmp_path, "qwen3", head_dim=16), "rmsnorm, MLP,Attention,Rotary", "--batch=2", "--length=12")
    norms = {"qwen3_rms_norm_input_layernorm", "qwen3_rms_norm_q_norm"}
    assert stems(out) == {*norms, "qwen3_mlp", "qwen3_attention", "qwen3_rotary_embedding"}
    cases = cases_at(out, tmp_path / "listing")
    assert [(case.args.split(")")[0], case.calls) for case in cases if case.op in norms] == [
        ("((T([2, 12, 32], bf16", (("qwen3", 5),)),
        ("((T([2, 12, 4, 16], bf16", (("qwen3", 2),)),
        ("((T([2, 12, 2, 16], bf16", (("qwen3", 2),)),
    ]
    assert {case.op for case in cases} >= {"qwen3_mlp.backward", "qwen3_attention.backward"}
    assert not troubles(judge_files(out, "aten", tmp_path / "scratch"))


def test_a_kernel_is_judged_against_a_traced_module(tmp_path, trace):
    out = trace(model(tmp_path, "llama", rms_norm_eps=0.25), "RMSNorm", "--length=12", "--mode=infer")
    source = "def llama_rms_norm_kernel_impl(x, weight): return F.rms_norm(x, [32], weight, EPS)"
    for eps, status in (("0.25", "passed"), ("1e-6", "wrong")):
        kernel = tmp_path / "llama_rms_norm" / "llama_rms_norm_implementation_v1.py"
        rows = judge_files(out, write_python(kernel, source.replace("EPS", eps)), tmp_path / eps)
        assert [row.status for row in rows] == [status]


def test_fake_integers_are_valid_and_blank_weights_are_drawn(tmp_path, trace):
    out = trace(model(tmp_path, "mixtral", num_local_experts=4), "Experts,Embedding", "--length=12")
    file = runpy.run_path(str(out / "mixtral_experts.py"))
    assert 0.015 < file["reference"].down_proj.detach().std() < 0.025
    ((_, experts, _),) = file["cases"]()
    assert experts.max() < 4 and (experts[:, 0] != experts[:, 1]).all()
    assert not troubles(judge_files(out, "aten", tmp_path / "scratch"))


def test_a_scripts_classes_are_copied_with_what_they_use(tmp_path, trace, script, caplog):
    out = trace(script, "block,odd", "--name", HOSTILE)
    assert stems(out) == {"block"} and "Odd: left out 1 of its calls, since it is given a lambda" in caplog.text
    assert "my_layers" not in (out / "block.py").read_text()
    file = runpy.run_path(str(out / "block.py"))
    reference, (((x,), named),) = file["reference"], file["cases"]()
    assert file["calls"] == [{HOSTILE: 2}] and HOSTILE in file["__doc__"]
    assert (reference.gain, reference.activation) == (3.0, torch.nn.functional.gelu)
    assert not reference.gate.bias.requires_grad and reference.weight.requires_grad
    assert x.stride() == (8, 48, 1) and x.requires_grad and named["mask"].stride() == (0, 8, 1)
    assert 2 <= named["rows"].min() <= named["rows"].max() < 6
    assert torch.equal(named["mask"][0], torch.full((4, 8), -torch.inf).triu(5))
    assert not troubles(judge_files(out, "aten", tmp_path / "scratch"))


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("m = nn.Linear(2, 2); m.weight = nn.Parameter(torch.ones(3, 2))", "its `weight` was changed"),
        ("m = nn.Linear(2, 2); m.forward = torch.tanh", "its `forward` was replaced"),
        ("m = nn.LazyLinear(2)", "it is lazy"),
    ],
)
def test_a_module_that_cannot_be_built_again_is_named(tmp_path, trace, caplog, source, cause):
    with pytest.raises(OpgaugeError, match="no module that matches could be written"):
        trace(write_python(tmp_path / "net.py", f"{source}; m(torch.ones(2))"), "Linear")
    assert cause in caplog.text


def test_autocast_and_a_failing_script(tmp_path, trace):
    source = """
        with torch.autocast("cpu"):
            nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))(torch.randn(3, 4))
        1 / 0
    """
    with pytest.raises(OpgaugeError, match="raised ZeroDivisionError"):
        trace(write_python(tmp_path / "net.py", textwrap.dedent(source)), "Linear")
    rows = judge_files(tmp_path / "out", "aten", tmp_path / "scratch")
    assert not troubles(rows) and all("bf16" in row.args for row in rows)


def test_bad_requests_are_errors_and_no_file_is_overwritten(trace, script):
    with pytest.raises(OpgaugeError, match="matches 'mlp'; the classes that ran are: Block, Gate, Odd"):
        trace(script, "MLP")
    with pytest.raises(click.UsageError):
        trace(script, " , ")
    edited = trace(script, "Gate") / "gate.py"
    edited.write_text("# Mine.")
    with pytest.raises(OpgaugeError, match=r"gate\.py exists and differs"):
        trace(script, "Block,Gate")
    assert stems(edited.parent) == {"gate"} and edited.read_text() == "# Mine."
