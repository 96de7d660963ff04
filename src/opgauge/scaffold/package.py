"""This module starts a WebGPU package in Hugging Face's format: its manifest, shader, cases and metadata."""

import itertools
import json
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from opgauge.cases.packages import BUILD, MANIFEST
from opgauge.cases.writing import write_case_file
from opgauge.records.arguments import ONNX_DOMAINS
from opgauge.records.case import Case
from opgauge.records.errors import OpgaugeError
from opgauge.scaffold.bench import bench_entry
from opgauge.scaffold.digests import write_metadata
from opgauge.scaffold.manifest import SHADER_FILE, NewManifest
from opgauge.scaffold.signature import signature_of
from opgauge.scaffold.skeleton import CASES_FILE, CASES_KEPT

LINE_CHARACTERS = 120
_NO_EXTRAS = {"expected": (), "metric_bytes": None, "metric_flops": None, "tunable_space": ()}
_PRELUDE = "{{ env.wgsl.resourceDeclarations }}\nalias Result = {{ resultType }};\n\n"


def write_package(root: Path, op: str, cases: list[Case]) -> Path:
    """Gives the new package's folder, which is named for the operator. Nothing is overwritten."""
    if not op.startswith(ONNX_DOMAINS):
        raise OpgaugeError(f"{op} is no ONNX operator, and only those can have a package")
    # This refuses an operator that has no valid case.
    signature_of(op, cases)
    new = NewManifest(op, cases)
    manifest = new.as_json()
    entries = [(case, bench_entry(case, manifest, new.inputs, new.outputs)) for case in cases[:CASES_KEPT]]
    files = {MANIFEST: f"{_laid_out(manifest)}\n", SHADER_FILE: _PRELUDE + new.pattern.shader}
    if stated := [entry for _, entry in entries if entry]:
        files["bench.json"] = f"{_laid_out({'op': op, 'cases': stated})}\n"
    names = itertools.chain([op], (f"{op}-v{version}" for version in itertools.count(2)))
    try:
        folder = next(root / name for name in names if not (root / name).exists())
        (folder / BUILD).mkdir(parents=True)
        for name, text in files.items():
            (folder / BUILD / name).write_text(text, encoding="utf-8", newline="\n")
    except OSError as error:
        raise OpgaugeError(f"{root / op}: cannot write there: {error.strerror}") from None
    write_metadata(folder / BUILD)
    if others := [case for case, entry in entries if not entry]:
        # As in bench.json, only the calls are kept.
        write_case_file([replace(case, **_NO_EXTRAS) for case in others], folder / CASES_FILE)
    return folder


def _laid_out(value: Any, indent: str = "", key: str = "") -> str:
    """JSON that is fit to edit: whatever is short enough stays on one line."""
    line = f"{indent}{key}{json.dumps(value)}"
    is_nested = isinstance(value, dict) or (isinstance(value, list) and any(isinstance(each, dict) for each in value))
    if len(line) < LINE_CHARACTERS or not is_nested:
        return line
    items = (
        [(f"{json.dumps(k)}: ", v) for k, v in value.items()] if isinstance(value, dict) else [("", v) for v in value]
    )
    opening, closing = "{}" if isinstance(value, dict) else "[]"
    members = ",\n".join(_laid_out(item, f"{indent}  ", name) for name, item in items)
    return f"{indent}{key}{opening}\n{members}\n{indent}{closing}"
