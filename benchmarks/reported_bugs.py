"""This benchmark counts how many imitations of reported bugs the judge catches, with and without its search.

usage: python benchmarks/reported_bugs.py FOLDER...

A FOLDER holds `cases.txt` and `kernels/`, or holds such folders, as tests/reported does. Each kernel is judged with
`BUG = True`, when it should fail, and with `BUG = False`, when it should pass. A folder without BUG is left out.
"""

import re
import shutil
import sys
import tempfile
from pathlib import Path

from rich.console import Console
from rich.markup import escape
from rich.table import Table

import opgauge

SWITCH = re.compile(r"^BUG = (True|False)\b", re.MULTILINE)
WAYS = {"with the search": {}, "without it": {"search": 0}}


def has_switch(folder: Path) -> bool:
    return any(SWITCH.search(path.read_text()) for path in folder.glob("kernels/**/*.py"))


def switched_copy(folder: Path, bug: bool, destination: Path) -> Path:
    shutil.copytree(folder / "kernels", destination, ignore=shutil.ignore_patterns("__pycache__"))
    for path in destination.rglob("*.py"):
        path.write_text(SWITCH.sub(f"BUG = {bug}", path.read_text()))
    return destination


def verdict(submission: opgauge.Submission) -> str:
    """Gives "passed", the statuses that failed the kernel, or "not judged" if it neither passed nor failed."""
    if submission.passed():
        return "passed"
    statuses = {each.status for each in submission.results() if each.failed or each.status == "delegated"}
    return ", ".join(sorted(statuses)) or "not judged"


def main(paths: list[Path]) -> None:
    found = [cases.parent for path in paths for cases in sorted(path.rglob("cases.txt"))]
    folders = [folder for folder in found if has_switch(folder)]
    if not folders:
        print(f"No folder has cases.txt and a kernel with a BUG switch.\n\n{__doc__}", file=sys.stderr)
        sys.exit(2)
    verdicts: dict[tuple[bool, str], list[str]] = {(bug, way): [] for bug in (True, False) for way in WAYS}
    with tempfile.TemporaryDirectory() as scratch, opgauge.Judge() as judge:
        for folder in folders:
            cases = opgauge.load_cases(folder / "cases.txt")
            for bug in (True, False):
                kernels = switched_copy(folder, bug, Path(tempfile.mkdtemp(dir=scratch), "kernels"))
                for way, options in WAYS.items():
                    verdicts[bug, way].append(verdict(judge.submit(kernels, cases, timing=False, **options)))

    table = Table("folder", *(f"BUG = {bug}\n{way}" for bug, way in verdicts))
    for folder, *row in zip(folders, *verdicts.values(), strict=True):
        table.add_row(escape(folder.name), *row)
    Console(width=120).print(table)
    for way in WAYS:
        caught, falsely_failed = (
            sum(each not in ("passed", "not judged") for each in verdicts[bug, way]) for bug in (True, False)
        )
        print(f"{way}: {caught} of {len(folders)} caught, {falsely_failed} of {len(folders)} falsely failed")
    if left_out := [folder.name for folder in found if folder not in folders]:
        print(f"left out, with no BUG switch: {', '.join(left_out)}")


if __name__ == "__main__":
    main([Path(each) for each in sys.argv[1:]])
