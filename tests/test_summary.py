"""What `opgauge run` prints: the summary in both formats, the notice of a long run, and the first run's example."""

import re
from pathlib import Path

import pytest
from markdown_it import MarkdownIt
from msgspec.structs import replace
from support import opgauge
from test_scores import A, B, C, case, result

from opgauge import load_cases
from opgauge.judge.candidate.errors import as_kernel_error
from opgauge.judge.candidate.interface import KernelError
from opgauge.kernels.selection import KernelSet
from opgauge.records.kernel import Kernel
from opgauge.records.summary import Summary
from opgauge.report.forecast import long_run_notice
from opgauge.report.summary import summary_text
from opgauge.runs.jobs import Scope, plan_jobs

ROOT = Path(__file__).parents[1]


def summary(*results, cases=(A, B, C), format="text", **fields):
    timed = [replace(each, environment={"timer": "events"}) for each in results]
    usual = {"ops_with_kernel": {each.op for each in cases}, "folder": "my run", "resumed": 0, "moot": 0}
    return summary_text(Summary(results=timed, cases=cases, **usual | fields), format)


@pytest.mark.parametrize(
    ("statuses", "answer"),
    [
        ("passed passed passed", "All 2 kernels passed every job."),
        ("passed declined passed", "All 2 kernels passed every job that was judged."),
        ("passed passed skipped", "No kernel failed, but 1 of the 2 could not be judged at all."),
        ("declined delegated skipped", "Nothing was judged."),
        ("wrong crashed passed", "1 of the 2 kernels failed: v1 on aten.relu.default."),
        ("passed", "The kernel passed every job."),
        ("timeout", "The kernel failed: v1 on aten.relu.default."),
    ],
)
def test_the_first_line_is_the_answer(statuses, answer):
    results = [result(each, status=status) for each, status in zip((A, B, C), statuses.split(), strict=False)]
    assert summary(*results).splitlines()[0] == answer


def test_a_loss_is_a_ratio_and_a_gain_a_share():
    text = summary(result(B, 1, 18), result(C, 4, 3))
    assert 'In the model "net", the calls that passed take 18.00 times as long as with the baseline.' in text
    assert 'In the model "lm", the calls that passed take 25% less time than with the baseline.' in text
    assert "18.00x as long" in text and not re.search(r"-[\d.]+%", text)
    assert "The verdicts on speed are 1 faster and 1 slower." in text


def test_the_legend_explains_the_columns_that_are_shown_and_the_next_command_comes_last():
    timed, untimed = summary(result(A, 4, 2)), summary(result(A))
    header = next(line for line in timed.splitlines() if line.startswith("operator"))
    explained = re.findall(r"^  ([^:\n]+): ", timed, re.MULTILINE)
    assert explained == [name for name in re.split(r"  +", header) if name not in ("operator", "failed")]
    assert re.findall(r"^  ([^:\n]+): ", untimed, re.MULTILINE) == ["passed", "not judged", "coverage"]
    assert timed.split("\n\n")[-1].startswith("Next:\n  opgauge report 'my run' ")


def test_the_references_are_named_as_such():
    assert "PyTorch references" in summary(result(A, 1, 9), has_references=True).split("\n\n")[0]
    assert "PyTorch references" not in summary(result(A, 1, 9))


@pytest.mark.parametrize(
    "text", ["<img src=x>", "[a](http://x.test)", "@octocat #12", "a|b", "*a* __b__", "`a` ``", "\n```\n# a", "a\\|b"]
)
def test_users_text_stays_text_in_markdown(text):
    own = case("relu", 1, **{text: 1})
    results = result(own, 4, 2, kernel=text), result(own, status="error", message=text, kernel=f"{text}2")
    tokens = MarkdownIt("commonmark").enable("table").parse(summary(*results, cases=[own], format="markdown"))
    inline = [child for token in tokens for child in token.children or ()]
    assert {child.type for child in inline} == {"text", "code_inline", "softbreak"}
    assert not re.search("[@#<]|://", "".join(child.content for child in inline if child.type == "text"))
    kinds = [token.type for token in tokens]
    assert (kinds.count("fence"), kinds.count("tr_open"), "heading_open" in kinds) == (2, 4, False)
    cells = [tokens[at + 1] for at, kind in enumerate(kinds) if kind == "td_open"]
    assert "".join(child.content for child in cells[1].children) == " ".join(text.split())


@pytest.mark.parametrize(
    ("source", "filters", "scope", "device", "flag"),
    [
        ("starter", {}, {}, "cpu", "--max-bytes 8MB"),
        ("starter", {}, {}, "cuda", None),
        ("starter", {"max_bytes": "8MB"}, {}, "cpu", None),
        ("starter", {"max_bytes": "1MB"}, {"search": 10_000}, "cpu", "--search"),
        ("modern", {}, {"search": 0}, "cuda", "--sample"),
    ],
)
def test_a_long_run_is_announced_with_the_flag_that_shortens_it(source, filters, scope, device, flag):
    cases = list(load_cases(source, **filters))
    jobs = plan_jobs(cases, KernelSet("aten").assign({each.op for each in cases}), Scope(**scope))
    notice = long_run_notice(jobs, device)
    assert flag in notice if flag else notice is None


@pytest.mark.parametrize(
    ("source", "scope", "flag"),
    [
        ("fused", {"edge": False}, "--sample"),
        ("fused", {"edge": False, "timing": False}, None),
        ("modern", {}, "--search"),
    ],
)
def test_a_gpu_run_of_the_library_is_announced_if_it_compiles_or_times_much(source, scope, flag):
    cases = list(load_cases(source))
    kernels = KernelSet("library", cases=cases).assign({each.op for each in cases}, "cuda")
    notice = long_run_notice(plan_jobs(cases, kernels, Scope(**scope)), "cuda")
    assert flag in notice if flag else notice is None


def test_triton_without_a_gpu_gets_a_hint():
    with pytest.raises(KernelError, match="TRITON_INTERPRET=1"), as_kernel_error(Kernel(name="v1")):
        raise RuntimeError("0 active drivers ([]). There should only be one.")


def test_the_flawed_kernel_of_make_run_passes_the_recorded_cases_and_is_caught(tmp_path):
    flags = re.search(r"run (--kernels docs/\S+ --ops \S+)", (ROOT / "Makefile").read_text())[1].split()
    done = opgauge("run", *flags, "--max-bytes", "1MB", "--search", 0, "--no-timing", "--out", tmp_path, cwd=ROOT)
    assert (done.returncode, "edge case non_finite" in done.stdout) == (1, True)
    assert re.search(r"A kernel passed (\d+) of the \1 selected cases", done.stdout)
