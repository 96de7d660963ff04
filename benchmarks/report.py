"""A report's size, and how long Chromium takes until it can be used.

usage: python benchmarks/report.py RUN [SCREENSHOT.png]
"""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from playwright.sync_api import sync_playwright

FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


def main(run: str, screenshot: str | None = None) -> None:
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        report = Path(folder) / "report.html"
        subprocess.run(
            [sys.executable, "-m", "opgauge", "report", run, "--out", report], check=True, capture_output=True
        )
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=FLAGS, chromium_sandbox=os.geteuid() != 0
        )
        page = browser.new_context(offline=True, viewport={"width": 1360, "height": 1130}).new_page()
        began = time.perf_counter()
        page.goto(report.as_uri())
        page.wait_for_selector("#cases tbody tr")
        shown = time.perf_counter()
        page.fill("#search", "f16")
        searched = time.perf_counter()
        size_mb = report.stat().st_size / 1e6
        print(f"{size_mb:.2f} MB; usable in {shown - began:.2f} s; a search in {searched - shown:.2f} s")
        if screenshot:
            page.fill("#search", "")
            page.evaluate("scrollTo(0, 0)")
            page.screenshot(path=screenshot)


if __name__ == "__main__":
    main(*sys.argv[1:])
