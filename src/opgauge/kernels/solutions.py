"""Solutions are kernels for definitions, in the layouts of other benchmarks.

Those are KernelBench's files and run folders, and the JSON files of flashinfer-bench and SOL-ExecBench.
"""

import os
import re
from collections.abc import Collection, Mapping
from pathlib import Path

from msgspec import structs

from opgauge.kernels.json_solutions import definition_of, is_solution, read_solution
from opgauge.kernels.layout import IMPLEMENTATION, KINDS
from opgauge.kernels.snapshot import read_kernel
from opgauge.records.definition import Definition, Form, definition_name
from opgauge.records.errors import OpgaugeError
from opgauge.records.kernel import Kernel

MODULE_CLASS = "ModelNew"
RUN_FILE = re.compile(r"level_(\d+)_problem_(\d+)_sample_(\d+)_kernel")


class Solutions:
    """One solution's file, or a folder of them. Each says which definition it is for, or is for the only one."""

    def __init__(self, name: str, files: list[Path]) -> None:
        self.name, self._files = name, files
        self._unused: list[Path] = []

    @classmethod
    def at(cls, choice: str | os.PathLike[str]) -> "Solutions | None":
        """None if there are none, so that the path must be in the layout of a kernel directory."""
        path = Path(os.path.abspath(choice))  # noqa: PTH100
        if path.is_dir():
            files = sorted(file for file in path.glob("*.py") if RUN_FILE.fullmatch(file.stem))
            files = files or _json_solutions_under(path)
        elif path.is_file() and path.suffix.lower() == ".json":
            files = [path]
        else:
            is_python = path.suffix == ".py" and path.is_file()
            is_named = bool(RUN_FILE.fullmatch(path.stem))
            is_module = is_python and "_implementation" not in path.name and MODULE_CLASS.encode() in path.read_bytes()
            files = [path] if is_module or (is_python and is_named) else []
        return cls(os.fspath(choice), files) if files else None

    def assign(self, ops: Collection[str], definitions: Mapping[str, Definition]) -> dict[str, list[Kernel]]:
        """The kernels for each operator that has any. `definitions` gives each operator's definition."""
        found: dict[str, list[Kernel]] = {}
        self._unused = []
        for file in self._files:
            if not (own := self._operators(file, definitions)):
                self._unused.append(file)
                continue
            if file.suffix == ".py":
                kernel = structs.replace(read_kernel(file), function=MODULE_CLASS, is_solution=True)
            else:
                kernel = read_solution(file)
            for op in own:
                found.setdefault(op, []).append(kernel)
        return found

    def unused_folders(self, ops: Collection[str]) -> str | None:
        if not self._unused:
            return None
        more = f" and {len(self._unused) - 1:,} more" if len(self._unused) > 1 else ""
        return f"{self._unused[0].name}{more}" + (f" in {self.name}" if len(self._files) > 1 else "")

    def _operators(self, file: Path, definitions: Mapping[str, Definition]) -> list[str]:
        distinct = list({each.name: each for each in definitions.values()}.values())
        if file.suffix != ".py":
            meant = self._named_in(file, distinct)
        elif numbers := RUN_FILE.fullmatch(file.stem):
            level, problem = int(numbers[1]), int(numbers[2])
            tasks = [each for each in distinct if each.form is Form.KERNELBENCH]
            meant = [each for each in tasks if each.problem == problem and each.level in (level, None)]
            if len(self._files) == len(distinct) == 1 and distinct[0].problem is None:
                meant = distinct
        else:
            names = definition_name(file.stem), definition_name(file.parent.name)
            meant = [each for each in distinct if each.name in names] or distinct
        if len(meant) > 1:
            raise OpgaugeError(
                f"{file} could be for {meant[0].name} or for {meant[1].name}; name one definition as the source, or "
                "name the file as KernelBench does: level_1_problem_2_sample_0_kernel.py, for a task in level1/"
            )
        return [op for op, each in definitions.items() if meant and each.name == meant[0].name]

    def _named_in(self, file: Path, distinct: list[Definition]) -> list[Definition]:
        """SOL-ExecBench does not read a solution's `definition`, so one in a task's own folder may name any."""
        name = definition_name(definition_of(file))
        if named := [each for each in distinct if each.name == name]:
            return named
        task = str(file.parent), "definition.json"
        return [each for each in distinct if each.snapshot and (each.snapshot.origin, each.snapshot.entry) == task]


def _json_solutions_under(folder: Path) -> list[Path]:
    """A kernel directory stays one, whatever else it holds."""
    kernels = (file for pattern in ("*", "*/*") for file in folder.glob(f"{pattern}{IMPLEMENTATION}*"))
    if any(file.suffix in KINDS for file in kernels):
        return []
    files = (file for file in folder.rglob("*.json") if file.is_file())
    visible = (file for file in files if not any(part.startswith(".") for part in file.relative_to(folder).parts))
    return sorted(filter(_is_json_solution, visible))


def _is_json_solution(file: Path) -> bool:
    try:
        return is_solution(file)
    except OSError as error:
        raise OpgaugeError(f"{file}: {error.strerror}") from None
