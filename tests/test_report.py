"""SQL, and the HTML report in a real browser."""

import json
import shutil
import sqlite3

import pytest
from chromium import launched
from click.testing import CliRunner
from msgspec import structs
from playwright.sync_api import expect
from support import DATA, json_rows, make_case, opgauge, restore, write_kernel

from opgauge import api
from opgauge.cli.explore import report_command
from opgauge.records.definition import Definition, Form
from opgauge.records.ranking import with_ranks
from opgauge.records.result import Result, Timing
from opgauge.records.text import shell_command
from opgauge.report.page import Contents, write_page
from opgauge.runs.reproduce import has_lost_its_kernel

MARKUP = "=</script><img src=x onerror=document.write(1)>'--"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    sizes = {MARKUP: [1, 2], "net": [2, 300, 40]}
    rows = [
        {"op": "aten.tanh", "args": f"((T([{size}], f32),), {{}})", "model": model, "count": size}
        for model in sizes
        for size in sizes[model]
    ]
    (folder / "cases.json").write_text(json.dumps([*rows, {"op": "aten.abs", "args": "((T([2, 3], i8),), {})"}]))
    write_kernel(
        folder / "k", f"if len(x) == 1: raise ValueError({MARKUP!r})\nreturn 2 * (2 * x).sigmoid() - 1", folder="tanh"
    )
    opgauge(
        "run", folder / "cases.json", "--kernels", folder / "k", "--device", "cpu", "--no-edge", "--out", folder / "run"
    )
    return folder / "run"


@pytest.fixture(scope="module")
def browser():
    with launched() as chromium:
        yield chromium


@pytest.fixture(scope="module")
def tab(browser):
    page, trouble = browser.new_context(offline=True, permissions=["clipboard-read", "clipboard-write"]).new_page(), []
    page.on("pageerror", lambda error: trouble.append(error))
    page.on("console", lambda message: trouble.append(message.text))
    page.on("request", lambda request: request.url.startswith(("file:", "blob:")) or trouble.append(request.url))
    return page, trouble


@pytest.fixture
def open_report(tab, tmp_path):
    """Opens the report of a command's arguments, or of `Contents`, at an address."""
    (page, trouble), path = tab, tmp_path / "report.html"

    def opened(*source, at=""):
        if isinstance(source[0], Contents):
            write_page(path, source[0])
        else:
            done = CliRunner().invoke(report_command, [*map(str, source), "--out", str(path)])
            assert done.exit_code == 0, done
        page.set_viewport_size({"width": 1280, "height": 720})
        page.goto(f"{path.as_uri()}#{at}")
        page.wait_for_selector("main[data-view]")
        return page

    trouble.clear()
    yield opened
    assert trouble == []


def matrix(op, rows, columns=128, dtype="f32", **calls):
    case = make_case(op, f"((T([{rows}, {columns}], {dtype}),), {{}})")
    return structs.replace(case, calls=tuple(calls.items()), count=sum(calls.values()) or 1)


def result(case, kernel, status="passed", us=None, **fields):
    """A result from a GPU. With a time, the baseline takes 100 us and the floor 10 us."""
    timing = us and Timing(
        kernel_s=us / 1e6,
        baseline_s=1e-4,
        floor_s=1e-5,
        memory_s=1e-5,
        speedup=100 / us,
        speedup_low=99 / us,
        speedup_high=101 / us,
        verdict="faster" if us < 100 else "slower",
        nbytes=case.nbytes,
        flops=case.nbytes**2 // 1000,
        kernel_peak_bytes=1000,
        baseline_peak_bytes=4000,
        samples={},
    )
    fields = {"args": case.args, "reproduce": f"opgauge run --case {case.id} --kernels {kernel}"} | fields
    where = {"seed": 0, "device": "cuda", "hardware": "A GPU"}
    return Result(status=status, timing=timing, case_id=case.id, op=case.op, kernel=kernel, **where, **fields)


@pytest.fixture(scope="module")
def rivals():
    """`narrow` wins the small case and `wide` the large one. `broken` is the fastest, and fails an edge case."""
    small, large = matrix("aten.tanh", 8, bert=3, gpt=36), matrix("aten.tanh", 512, gpt=1)
    other, bare = matrix("aten.abs", 64, bert=30), matrix("aten.neg", 4096, bert=2)
    times = {"narrow": (20, 400), "wide": (50, 25), "broken": (11, 11)}
    results = [
        result(case, name, us=us) for name in times for case, us in zip((small, large), times[name], strict=True)
    ]
    results += [
        result(small, "broken", "wrong", check="values", message="a NaN is lost", edge="ties", args=other.args),
        result(other, "only", us=50, warnings={"strides": "the output has other strides"}),
    ]
    return Contents("rivals", [small, large, other, bare], with_ranks(results))


def cells(page, section, title):
    return page.locator(f"#{section} td[data-title='{title}']")


def test_a_run_shows_scores_and_failures(open_report, run):
    page = open_report(run)
    expect(page.locator("#unfinished")).to_have_count(0)
    expect(page.locator(".tile").nth(0)).to_contain_text("75%pass rate: 3 passed, 1 failed")
    expect(page.locator(".tile").nth(1)).to_contain_text("60%coverage of 5 cases")
    page.click("#findings a:text('1 job failed')")
    expect(page.locator("#failures")).to_contain_text(MARKUP)
    page.press("text=Copy command", "Enter")
    expect(page.locator(".command button")).to_have_text("Copied")
    (failure,) = (each for each in api.load_results(run) if each.failed)
    assert page.evaluate("navigator.clipboard.readText()") == failure.reproduce
    page.click("#failures dd a")
    page.click("#case dd a")
    expect(page.locator("#model")).to_have_value(MARKUP)
    expect(cells(page, "cases", "arguments")).to_have_count(2)
    assert page.locator("img").count() == 0


def test_failures_are_grouped_by_cause_with_the_smallest_call(open_report):
    cases = [matrix("aten.tanh", rows) for rows in range(45, 0, -1)]
    found = {"edge": "search-1", "condition": "when self is odd", "cause": "size", "check": "values"}
    results = [
        *(result(case, "v1", "wrong", check="values", message=f"{case.nbytes} are wrong") for case in cases[:20]),
        result(cases[0], "v1", "wrong", message="only when self is odd: off", args=cases[-3].args, **found),
        *(result(case, "v1", "error", message=f"no tile for {case.args} (line 3)") for case in cases[20:32]),
        *(result(case, "v1", "error", message=f"{case.nbytes} bytes of shared memory") for case in cases[32:40]),
        *(result(case, "v1", "delegated", message="it calls the operator") for case in cases[40:44]),
        result(cases[44], "v1", warnings={"strides": "the output has other strides"}),
        result(cases[44], "v1", "declined", edge="search-2", condition="when the dtype is int64", message="floats"),
    ]
    page = open_report(Contents("causes", cases, results))
    expect(page.locator(".tile").nth(0)).to_contain_text("2.1%of the jobs passed: 1 passed, 41 failed, 5 not judged")
    page.click("nav >> text=Failures (41)")
    expect(page.locator("article dd code")).to_contain_text(["[3, 128]", "[14, 128]", "[6, 128]"])
    expect(page.locator("article")).to_have_count(3)
    expect(page.locator("#unsupported")).to_contain_text("the dtype is int64")
    expect(page.locator("#unjudged tbody tr").first).to_contain_text("it calls the operator((T([2, 128]")
    expect(page.locator("#warnings")).to_contain_text("the output has other strides")
    page.click("text=12 jobs")
    expect(cells(page, "cases", "arguments")).to_contain_text(["no tile for"] * 12)


def test_rivals_are_paired_and_the_best_one_counts(open_report, rivals):
    page = open_report(rivals)
    # `narrow` saves the most time. It and `only` have speedups of 5, 0.25 and 2.
    expect(page.locator(".tile").nth(2)).to_contain_text("1.36x")
    page.click("text=the best; compare")
    expect(cells(page, "duels", "winner")).to_have_text(["narrow", "wide"])
    expect(cells(page, "duels", "narrow")).to_contain_text(["5.00x20 us1 kB at peak", "0.25x"])
    expect(cells(page, "standings", "first or tied on")).to_have_text(["1 case", "1 case", "not ranked"])
    page.press("canvas", "End")
    expect(page.locator(".pointed")).to_contain_text("broken on aten.tanh.default: 11 us for 262 kB")

    page.click("nav >> text=Tune next")
    # 30 calls of 40 us over the floor, and then 39 of 10 us and one of 15 us.
    expect(cells(page, "timed", "left to save")).to_contain_text(["1.2 ms", "405 us"])
    expect(page.locator("#untimed tbody tr")).to_contain_text(["aten.neg.defaultno kernel4.19 MB"])
    page.select_option("#model", "gpt")
    expect(cells(page, "timed", "left to save")).to_have_text(["375 us100%"])


def test_a_real_gpu_run_that_was_stopped(open_report, tmp_path):
    restore((DATA / "run_on_h200.sql").read_text(), tmp_path)
    assert "these scores lack 4 of its jobs" in opgauge("scores", tmp_path).stderr
    page = open_report(tmp_path)
    expect(page.locator("main")).to_contain_text("NVIDIA H200: CUDA events, held stream, cold L2")
    expect(page.locator("#unfinished")).to_contain_text("these scores lack 4 of its jobs")

    page = open_report(tmp_path, at="view=kernels&op=gemma_rms_norm.backward")
    expect(cells(page, "standings", "speedup")).to_contain_text(["8.04x", "4.38x"])
    expect(cells(page, "duels", "winner")).to_have_text(["triton"] * 3)
    expect(cells(page, "duels", "liger").first).to_have_text("3.76x13.1 us60.4 kB at peak")
    page.click("nav >> text=Roofline")
    page.press("canvas", "End")
    page.press("canvas", "Enter")
    expect(page.locator("#case")).to_contain_text("gemma_rms_norm")


def test_a_point_on_the_roofline_leads_to_its_case(open_report, rivals):
    page = open_report(rivals, at="view=roofline&kernel=only&model=bert")
    # A lone point is in the middle of its axis, and here under the roof.
    box = page.locator("canvas").bounding_box()
    for top in range(20, int(box["height"]), 20):
        page.mouse.move(box["x"] + box["width"] / 2 + 25, box["y"] + top)
        if page.locator(".pointed a").count():
            break
    expect(page.locator(".pointed")).to_contain_text("only on aten.abs.default: 50 us")
    page.mouse.down()
    page.mouse.up()
    expect(page.locator("#case")).to_contain_text("50 us, and the baseline 100 us")
    expect(page.locator("#case")).to_contain_text("1 kB, and the baseline 4 kB")


def test_a_model_has_its_own_calls_and_an_edge_case_has_none(open_report, rivals):
    page = open_report(rivals, at="view=cases&kernel=broken")
    expect(cells(page, "cases", "calls")).to_have_text(["39", "1", ""])
    expect(cells(page, "cases", "size")).to_have_text(["4.1 kB", "262 kB", ""])
    expect(cells(page, "cases", "arguments").last).to_contain_text("edge case tiesa NaN is lost")
    page.select_option("#model", "gpt")
    expect(cells(page, "cases", "its calls")).to_have_text(["36", "1"])


def test_a_search_finds_a_shape_however_it_is_typed(open_report):
    shapes = [(64, 128, "bf16"), (64, 128, "f16"), (128, 64, "f16"), (164, 1280, "f32"), ("2, 64", 128, "f32")]
    cases = [matrix("aten.tanh", *shape) for shape in shapes]
    cases[3] = structs.replace(cases[3], id="00bf16aa00000000")
    padding = "T([1], f32), " * 100
    cases.append(make_case("aten.cat", f"(([{padding}T([7, 9], i8, stride=(64, 128)), {padding}],), {{}})"))
    page = open_report(Contents("shapes", cases), at="view=cases")
    spellings = ["[64, 128]", "64x128", "64 \u00d7 128", "(64,128)", "64 128", "torch.Size([64, 128])", "[64, 128"]
    expected = dict.fromkeys(spellings, (0, 1)) | dict.fromkeys(["bf16", "torch.bfloat16", "T([64,128], bf16)"], (0,))
    expected |= {"fp16": (1, 2), "TANH 1280": (3,), "00bf16": (3,), "7x9": (5,), cases[2].args: (2,), "[64]": ()}
    expected |= {'"64, 128]"': (0, 1, 4), f"[{'1' * 60}z": ()}
    for query, positions in expected.items():
        page.fill("#search", query)
        links = page.eval_on_selector_all("td.long a", "links => links.map(link => link.hash.split('id=')[1])")
        assert links == [cases[at].id for at in positions], query


def test_a_view_survives_a_reload(open_report):
    page = open_report("starter")
    expect(page.locator(".tile").nth(0)).to_have_text("342cases")
    page.click("#operators >> text=aten.cat.default")
    page.fill("#search", "f16")
    page.click("th button:text-is('size')")
    page.click("button:text-is('Next')")
    expect(page.locator("[role=status]")).to_contain_text("51 to ")
    shown = page.inner_text("main")
    page.reload()
    expect(page.locator("#search")).to_have_value("f16")
    assert page.inner_text("main") == shown
    page.mouse.wheel(0, 500)
    page.wait_for_function("() => scrollY > 300 && document.querySelector('th').getBoundingClientRect().top === 0")


def test_no_view_is_cut_off_on_a_phone_and_dark_mode_is_dark(open_report, rivals):
    page = open_report(rivals)
    page.set_viewport_size({"width": 390, "height": 800})
    for view in ("failures", "kernels", "tuning", "roofline", "cases", "overview"):
        page.evaluate(f"location.hash = 'view={view}'")
        page.wait_for_selector(f"main[data-view={view}]")
        assert page.evaluate("document.documentElement.scrollWidth") == 390, view
    page.emulate_media(color_scheme="dark")
    expect(page.locator("body")).to_have_css("background-color", "rgb(18, 22, 28)")


def test_definitions_and_references_are_named_as_such(open_report):
    own = Definition(name="swiglu", form=Form.PYTHON, digest="0")
    forward, cat = structs.replace(matrix("aten.tanh", 1), op="swiglu", definition=own), matrix("aten.cat", 2)
    backward = structs.replace(forward, id="1", op="swiglu.backward")
    reference = result(cat, "cat_implementation_torch", us=1750, reproduce="opgauge run x --kernels library --seed 0")
    results = [result(forward, "v1", us=50), result(backward, "v1", "wrong", check="values"), reference]
    page = open_report(Contents("definitions", [forward, backward, cat], results))
    expect(cells(page, "definitions", "gradients")).to_have_text("swiglu.backward")
    expect(cells(page, "operators", "kernel")).to_contain_text(["a reference", "fails in the gradients"])
    expect(cells(page, "operators", "peak memory").last).to_have_text("25%")
    expect(page.locator(".tile").nth(4)).to_contain_text("9.00xas long as the baseline")


def test_a_replaced_kernel_shows_only_as_a_change(open_report, run, tmp_path):
    """The first run's kernel is `v1`, which fails one case."""
    after, old = shutil.copytree(run, tmp_path / "after"), run.parent / "k" / "tanh" / "tanh_implementation_v1.py"
    old.unlink()
    write_kernel(run.parent / "k", "return 2 * (2 * x).sigmoid() - 1", folder="tanh", name="v2")
    cases = api.load_cases(run.parent / "cases.json")
    results = api.run(cases, kernels=run.parent / "k", device="cpu", out=after, timing=False, edge=False)
    assert api.load_results(after) == list(results)
    assert len(api.load_results(after, superseded=True)) == 8

    page = open_report(after, "--before", run)
    expect(page.locator(".tile").nth(0)).to_contain_text("4 passed, 0 failed")
    page.click("nav >> text=Changes (1)")
    expect(page.locator("tbody tr")).to_have_text("gainaten.tanh.defaultv1 \u2192 v2((T([1], f32),), {})errorpassed")
    assert "--before needs a run" in str(
        CliRunner().invoke(report_command, ["starter", "--before", str(run)]).exception
    )


def test_a_kernel_is_lost_only_if_its_file_is_gone(tmp_path):
    (tmp_path / "a kernel").touch()
    selectors = [f"{tmp_path}/gone", f"{tmp_path}/a kernel", f"{tmp_path}#variant", "library", f"{tmp_path}/\udce9"]
    lost = [has_lost_its_kernel(shell_command(["opgauge", "run", "--kernels", each])) for each in selectors]
    assert lost == [True, False, False, False, False]


def test_sql_joins_cases_and_results(run):
    query = "SELECT shapes, dtypes, bytes, models, status FROM cases LEFT JOIN results ON id = case_id ORDER BY bytes"
    first, second, *_ = json_rows("sql", query, run)
    assert first == {"shapes": [[1]], "dtypes": ["f32"], "bytes": 4, "models": [MARKUP], "status": "error"}
    assert (second["shapes"], second["status"]) == ([[2, 3]], None)
    assert json_rows("sql", "SELECT count(*) n, 'inf'::DOUBLE n FROM results", "starter") == [{"n": 0, "n_1": "inf"}]


def test_sql_keeps_names_as_text_and_names_its_errors(run):
    done = opgauge("sql", "SELECT models[1] FROM cases WHERE bytes = 4", run, "--format", "csv")
    assert done.stdout.splitlines()[1] == f"'{MARKUP}"
    for query, words in (("SELECT nothing FROM cases", "nothing"), (" ", "empty")):
        done = opgauge("sql", query, run)
        assert (done.returncode, words in done.stderr) == (2, True)


def test_each_kind_of_hardware_has_its_own_scores(run, open_report, tmp_path):
    mixed = shutil.copytree(run, tmp_path / "mixed")
    with sqlite3.connect(mixed / "results.db") as database:
        database.execute("UPDATE results SET record = json_set(record, '$.hardware', 'Other') WHERE rowid = 2")
    page = open_report(mixed)
    expect(page.locator(".tiles")).to_have_count(2)
    assert sorted(row["passed"] for row in json_rows("scores", mixed) if row["name"] == "all") == [1, 2]
    assert "\nOther " in opgauge("scores", mixed).stdout
