"""SQL, and the HTML report in a real browser."""

import json
import shutil
import sqlite3

import pytest
from chromium import launched
from playwright.sync_api import expect
from support import json_rows, opgauge, relu_trace, write_kernel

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


@pytest.fixture
def open_report(browser, tmp_path):
    page, trouble = browser.new_context(offline=True).new_page(), []
    page.on("pageerror", lambda error: trouble.append(error))
    page.on("console", lambda message: trouble.append(message.text))
    page.on("request", lambda request: request.url.startswith(("file:", "blob:")) or trouble.append(request.url))

    def opened(source):
        done = opgauge("report", source, "--out", tmp_path / "report.html")
        assert done.returncode == 0, done.stderr
        page.goto((tmp_path / "report.html").as_uri())
        page.wait_for_selector("#cases")
        return page

    yield opened
    assert trouble == []


def test_jobs_that_were_not_judged_count_in_the_first_tile(open_report, tmp_path):
    body = "if len(x) == 1: raise NotImplementedError\nreturn x.relu() if len(x) == 2 else x.clamp_min(0)"
    options = ["--kernels", write_kernel(tmp_path, body), "--device", "cpu", "--no-edge", "--no-timing"]
    opgauge("run", relu_trace(tmp_path, 3), *options, "--out", tmp_path / "run")
    tile = open_report(tmp_path / "run").locator(".tile").nth(0)
    expect(tile).to_contain_text("33.3%of the jobs passed: 1 passed, 0 failed, 2 not judged")


def test_a_run_shows_scores_failures_and_a_roofline(open_report, run):
    page = open_report(run)
    expect(page.locator(".tile").nth(0)).to_contain_text("75%pass rate: 3 passed, 1 failed")
    expect(page.locator(".tile").nth(1)).to_contain_text("60%coverage of 5 cases")
    expect(page.locator("#failures")).to_contain_text(MARKUP)
    expect(page.locator("#failures")).to_contain_text("--rerun")
    expect(page.locator("#operators")).to_contain_text("left to save")
    expect(page.locator("#roofline canvas")).to_be_visible()
    assert page.locator("img").count() == 0


def test_cases_are_searched_filtered_and_sorted(open_report, run):
    page = open_report(run)
    arguments = page.locator("#cases tbody td.long")
    page.select_option("#status", "no result")
    expect(arguments).to_have_text(["((T([2, 3], i8),), {})"])
    page.select_option("#status", "")
    page.select_option("#model", "net")
    page.click("#cases th button:text-is('size')")
    expect(arguments).to_contain_text(["[300]", "[40]", "[2]"])
    page.fill("#search", "TANH [40]")
    expect(arguments).to_have_count(1)
    page.select_option("#operator", "aten.abs.default")
    expect(page.locator("#cases [role=status]")).to_have_text("Nothing matches.")


def test_a_source_alone_is_a_viewer_with_pages(open_report):
    page = open_report("starter")
    expect(page.locator(".tile").nth(0)).to_have_text("342cases")
    page.click("#cases button:text-is('Next')")
    expect(page.locator("#cases [role=status]")).to_have_text("51 to 100 of 342")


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
