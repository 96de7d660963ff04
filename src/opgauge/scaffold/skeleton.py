"""A skeleton is a kernel that declines every case. This module writes one, with some cases to start on."""

import textwrap
from pathlib import Path
from string import Template

from opgauge.cases.writing import write_case_file
from opgauge.kernels.layout import IMPLEMENTATION, folder_names, function_name
from opgauge.kernels.solutions import MODULE_CLASS
from opgauge.kernels.webgpu.bindings import Resolved, StorageBinding, UniformBinding, declarations
from opgauge.kernels.webgpu.manifest import Field
from opgauge.records.case import Case
from opgauge.records.definition import BACKWARD
from opgauge.records.errors import OpgaugeError
from opgauge.scaffold.languages import LANGUAGES
from opgauge.scaffold.patterns import pattern_for
from opgauge.scaffold.signature import KernelSignature

CASES_FILE = "cases.jsonl"
CASES_KEPT = 10
ARGUMENT_CHARACTERS = 400


def skeleton(op: str, signature: KernelSignature, language: str) -> str:
    suffix = LANGUAGES[language].suffix
    text = Template((Path(__file__).parent / "templates" / f"{language}.txt").read_text()).substitute(
        function=function_name(folder_names(op)[-1], suffix),
        parameters=signature.python_parameters if suffix == ".py" else signature.cpp_parameters,
        returns=signature.cpp_returns,
        **(_wgsl_parts(op, signature) if language == "wgsl" else {}),
    )
    if signature.constructor is None:
        return text
    if suffix != ".py":
        raise OpgaugeError(f"{op} is a module, so its solution is Python; that may build {language} with load_inline")
    helpers, _, function = text.rpartition("\ndef ")
    forward = f"def forward(self, {signature.python_parameters}):\n{function.partition(chr(10))[2]}"
    constructor = ", ".join(filter(None, ["self", signature.constructor]))
    methods = f"def __init__({constructor}):\n    super().__init__()\n\n{forward}"
    return f"{helpers}\nclass {MODULE_CLASS}(torch.nn.Module):\n{textwrap.indent(methods, '    ')}"


def _wgsl_parts(op: str, signature: KernelSignature) -> dict[str, str]:
    """The shader of the operator's pattern, and the Python that plans it."""
    pattern = pattern_for(op, len(signature.tensors), is_pointwise=signature.is_pointwise)
    operands = [name for name, place in signature.tensors.items() if place < len(pattern.operands)]
    names, sizes = [*pattern.operands, "result"], pattern.sizes
    bindings: list[Resolved] = [StorageBinding(name, name, name == "result", "f32", None) for name in names]
    bindings.append(UniformBinding("params", "Params", [Field(name=size, type="u32") for size in sizes]))
    plan = [
        *([f"{', '.join(pattern.operands)} = {', '.join(operands)}"] if operands else []),
        f'result = wgsl.empty({pattern.shape}, "float32")',
        *(f"{size} = {formula}" for size, formula in sizes.items()),
        f'params = wgsl.constant(struct.pack("{len(sizes)}I", {", ".join(sizes)}))',
        f"bindings = dict({', '.join(f'{each.name}={each.name}' for each in bindings)})",
        f"workgroups = {pattern.workgroups}",
    ]
    indented = textwrap.indent("\n".join(plan), "    ")
    return {"declarations": declarations(bindings, {}), "shader": pattern.shader, "plan": indented}


def entry_name(op: str, signature: KernelSignature, language: str) -> str:
    """What a kernel's file must define."""
    is_module = signature.constructor is not None
    return MODULE_CLASS if is_module else function_name(folder_names(op)[-1], LANGUAGES[language].suffix)


def case_lines(cases: list[Case]) -> list[str]:
    return [
        f"{case.count:,} calls: {textwrap.shorten(case.args, ARGUMENT_CHARACTERS, placeholder=' ...')}"
        for case in _forward(cases)
    ]


def _forward(cases: list[Case]) -> list[Case]:
    """A definition's backward cases have the same text again."""
    return [case for case in cases if case.definition is None or not case.op.endswith(BACKWARD)] or cases


def write_folder(root: Path, op: str, signature: KernelSignature, cases: list[Case], language: str) -> Path:
    """Gives the new kernel's file, which takes the first free version number. Nothing is overwritten."""
    folder, suffix, kept = root / folder_names(op)[-1], LANGUAGES[language].suffix, _forward(cases)[:CASES_KEPT]
    listed = ["", "Its most-used cases. T(shape, dtype) is a tensor:", *case_lines(kept)] if kept else []
    mark = "#" if suffix == ".py" else "//"
    header = "".join(f"{mark} {line}".rstrip() + "\n" for line in [*signature.schema.splitlines(), *listed])
    text = f"{header}\n{skeleton(op, signature, language)}"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        version = 1
        while any(folder.glob(f"*{IMPLEMENTATION}_v{version}.*")):
            version += 1
        file = folder / f"{folder.name}{IMPLEMENTATION}_v{version}{suffix}"
        with file.open("x", encoding="utf-8") as opened:
            opened.write(text)
    except OSError as error:
        raise OpgaugeError(f"{folder}: cannot write there: {error.strerror}") from None
    if kept and kept[0].definition is None and not (folder / CASES_FILE).exists():
        write_case_file(kept, folder / CASES_FILE)
    return file
