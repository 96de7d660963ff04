"""Starts the system's Chromium, with none of its own traffic."""

import os
import shutil
from contextlib import contextmanager

from conftest import unavailable
from playwright.sync_api import sync_playwright

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


@contextmanager
def launched(*flags):
    if (path := shutil.which("chromium")) is None:
        unavailable("needs chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=path, args=[*QUIET, *flags], chromium_sandbox=os.geteuid() != 0
        )
