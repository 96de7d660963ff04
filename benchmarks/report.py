"""A report's size, and how long Chromium takes to open it, to show each view and to search.

usage: python benchmarks/report.py RUN|SOURCE

Each case of a source gets a stand-in result with random times, so the whole corpus needs no GPU.
"""

import os
import random
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from playwright.sync_api import sync_playwright

import opgauge
from opgauge.records.case import Case
from opgauge.records.result import Result, Timing
from opgauge.report.page import Contents, write_page
from opgauge.store import is_run, read_cases, read_results

FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
# The second frame starts only once the first has been painted.
PAINTED = "new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))"


def stand_in(case: Case) -> Result:
    floor_s = max(case.nbytes / 4e12, 2e-6)
    kernel_s, speedup = floor_s * random.uniform(1, 6), random.uniform(0.5, 2)
    timing = Timing(
        kernel_s=kernel_s,
        baseline_s=kernel_s * speedup,
        floor_s=floor_s,
        memory_s=floor_s,
        speedup=speedup,
        speedup_low=speedup * 0.98,
        speedup_high=speedup * 1.02,
        kernel_host_s=random.uniform(5e-6, 5e-5),
        baseline_host_s=random.uniform(5e-6, 5e-5),
        verdict="faster" if speedup > 1 else "slower",
        nbytes=case.nbytes,
        flops=int(case.nbytes * 10 ** random.uniform(-1, 3)),
        samples={},
    )
    return Result(
        status="passed",
        timing=timing,
        case_id=case.id,
        op=case.op,
        args=case.args,
        kernel="aten",
        seed=0,
        device="cuda",
        hardware="stand-in",
        reproduce=f"opgauge run {case.source} --case {case.id} --kernels aten --device cuda --seed 0 --no-edge --rerun",
    )


def main(source: str) -> None:
    random.seed(0)
    if is_run(Path(source)):
        cases, results = read_cases(Path(source)), read_results(Path(source), samples=False)
    else:
        cases = list(opgauge.load_cases(source))
        results = [stand_in(case) for case in cases]
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        report = Path(folder) / "report.html"
        write_page(report, Contents(source, cases, results))
        print(f"{len(results):,} results in {report.stat().st_size / 1e6:.2f} MB")
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=FLAGS, chromium_sandbox=os.geteuid() != 0
        )
        page = browser.new_context(offline=True).new_page()

        @contextmanager
        def timed(step: str) -> Iterator[None]:
            began = time.perf_counter()
            yield
            page.evaluate(PAINTED)
            print(f"{step}: {time.perf_counter() - began:.2f} s")

        with timed("usable"):
            page.goto(report.as_uri())
            page.wait_for_selector("tbody tr")
        for tab in page.locator("nav a").all_inner_texts()[1:]:
            with timed(tab):
                page.click(f"nav >> text={tab}")
        with timed("a search"):
            page.fill("#search", "[64, 128]")
        print(page.inner_text("[role=status]"))


if __name__ == "__main__":
    main(*sys.argv[1:])
