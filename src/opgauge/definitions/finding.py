"""Finds the definitions in a file or a folder, without running any of their code."""

import ast
import os
import re
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from msgspec import structs

from opgauge.definitions import model_calls
from opgauge.definitions.forms.tasks.finding import belongs_to_a_task, is_definition, read_tasks
from opgauge.kernels.snapshot import digest_of, read_snapshot
from opgauge.records.definition import Definition, Form, definition_name
from opgauge.records.errors import OpgaugeError

_FORMS = {Form.PYTHON: {"reference", "cases"}, Form.KERNELBENCH: {"Model", "get_inputs", "get_init_inputs"}}
# These hold an environment or a cache, with thousands of Python files that are no one's definitions.
_SKIPPED_FOLDERS = ("__pycache__", "site-packages", "node_modules")
_SUFFIXES = (".py", ".json", ".jsonl")
MAX_FILE_BYTES = 16 * 2**20


class Found(NamedTuple):
    """What a file or a folder stands for."""

    # Each with its file.
    definitions: list[tuple[Path, Definition]]
    # The JSON files that define tasks, even those that have no cases, and the other files of such tasks.
    task_files: list[Path]


def definitions_at(path: Path) -> Iterator[tuple[Path, Definition]]:
    """Each definition that a file or a folder stands for, with its file."""
    return iter(find_definitions(path).definitions)


def find_definitions(path: Path, is_wanted: Callable[[str], bool] = lambda _: True) -> Found:
    """A Python file that is named must be a definition. A JSON task whose name is not wanted is read no further."""
    if path.is_dir():
        files = [Path(folder, name) for folder, names in _walk(path) for name in names]
        files = sorted((each for each in files if each.suffix.lower() in _SUFFIXES), key=_in_number_order)
        found = [(file, _read(file, form)) for file in files if file.suffix == ".py" and (form := _form(file))]
        tasks = list(filter(is_definition, files))
        others = list(filter(belongs_to_a_task, files)) if tasks or found else []
        return Found(found + read_tasks(tasks, is_wanted), tasks + others)
    if path.suffix == model_calls.SUFFIX:
        return Found([(path, with_model_calls(path))], [])
    if path.suffix.lower() == ".py" and path.exists():
        if (form := _form(path)) is None:
            raise OpgaugeError(
                f"{path}: a definition needs `reference` and `cases`, and a KernelBench task needs `Model`, "
                "`get_inputs` and `get_init_inputs`"
            )
        return Found([(path, _read(path, form))], [])
    tasks = [path] if path.is_file() and is_definition(path) else []
    if not tasks and path.is_file() and belongs_to_a_task(path):
        raise OpgaugeError(
            f"{path} is a part of a task, but not its definition; give the definition or its folder as the source, "
            "and a solution with --kernels"
        )
    return Found(read_tasks(tasks, is_wanted), tasks)


def with_model_calls(file: Path) -> Definition:
    """The definition that a file of a model's calls is for, with those calls as its cases."""
    content = file.read_bytes()
    own = _read(model_calls.decoded(content, file).definition_file, Form.RECORDED)
    assert own.snapshot is not None
    beside = own.snapshot.entry + model_calls.SUFFIX
    snapshot = structs.replace(own.snapshot, files=(*own.snapshot.files, (beside, content)))
    return structs.replace(own, snapshot=snapshot, digest=digest_of(snapshot, wherever_it_is=True))


def top_level_names(file: Path) -> set[str]:
    """The names that a Python file binds. Raises OpgaugeError, with the line, if it does not parse."""
    if (size := file.stat().st_size) > MAX_FILE_BYTES:
        raise OpgaugeError(f"{file}: the file has {size:,} bytes; the limit is {MAX_FILE_BYTES:,}")
    try:
        with warnings.catch_warnings(action="ignore"):
            waiting: list[ast.AST] = [ast.parse(file.read_bytes())]
    except (SyntaxError, ValueError, RecursionError) as error:
        line = f", line {error.lineno}" if isinstance(error, SyntaxError) and error.lineno else ""
        raise OpgaugeError(f"{file}{line}: {type(error).__name__}: {getattr(error, 'msg', error)}") from None
    names = set()
    while waiting:
        match node := waiting.pop():
            case ast.FunctionDef(name=name) | ast.ClassDef(name=name) | ast.Name(id=name, ctx=ast.Store()):
                names.add(name)
            case ast.alias():
                names.add(node.asname or node.name)
            case _:
                waiting += ast.iter_child_nodes(node)
    return names


def _walk(top: Path) -> Iterator[tuple[str, list[str]]]:
    for folder, subfolders, names in os.walk(top):
        subfolders[:] = [each for each in subfolders if not each.startswith(".") and each not in _SKIPPED_FOLDERS]
        yield folder, [name for name in names if not name.startswith(".") and Path(folder, name).is_file()]


def _in_number_order(file: Path) -> list[str]:
    return [re.sub(r"\d+", lambda digits: digits[0].zfill(12), part) for part in file.parts]


def _form(file: Path) -> Form | None:
    """A file that does not parse is a broken definition only if it looks like one."""
    with file.open("rb") as opened:
        words = set(re.findall(r"\w+", opened.read(MAX_FILE_BYTES).decode(errors="replace")))
    if not any(needed <= words for needed in _FORMS.values()):
        return None
    names = top_level_names(file)
    # A solution often holds a copy of its task.
    is_solution = "ModelNew" in names or any(name.endswith("_kernel_impl") for name in names)
    is_kernel_file = is_solution and ("_implementation" in file.name or file.name.endswith("_kernel.py"))
    return None if is_kernel_file else next((form for form, needed in _FORMS.items() if needed <= names), None)


def _read(file: Path, form: Form) -> Definition:
    # Not resolved: a link's own name may be the operator's.
    file = Path(os.path.abspath(file))  # noqa: PTH100
    if (text := str(file)) != text.encode(errors="replace").decode():
        raise OpgaugeError(f"the definition's path is not UTF-8 text; rename it: {text!r}")
    snapshot = read_snapshot(file)
    level, problem = re.fullmatch(r"level_?(\d+)", file.parent.name, re.IGNORECASE), re.match(r"(\d+)_", file.name)
    is_task = form is Form.KERNELBENCH
    return Definition(
        name=definition_name(file.stem),
        form=form,
        digest=digest_of(snapshot, wherever_it_is=True),
        snapshot=snapshot,
        level=int(level[1]) if is_task and level else None,
        problem=int(problem[1]) if is_task and problem else None,
    )
