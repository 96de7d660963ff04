"""Lists the cases of definitions. Their code runs in a child process, so that the parent never imports torch."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from msgspec import Struct, msgpack

from opgauge.records.arguments import MAX_INTEGER
from opgauge.records.case import Case, case_id
from opgauge.records.definition import BACKWARD, Definition
from opgauge.records.errors import OpgaugeError
from opgauge.records.text import ends_of

_LIST = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[2]); "
    "from opgauge.definitions.lister import main; main(sys.argv[1])"
)
REQUEST = "request"
OUTPUT_CHARACTERS = 1000


class Listed(Struct, frozen=True, kw_only=True):
    """What is known of one case before it is judged."""

    args: str
    nbytes: int
    has_gradients: bool
    calls: Mapping[str, int] | None = None
    name: str | None = None
    count: int = 1


def list_cases(definitions: Sequence[tuple[Definition, str]]) -> list[Case]:
    """The cases of each definition, which comes with its source. Raises OpgaugeError for one that is broken."""
    if not definitions:
        return []
    with tempfile.TemporaryDirectory(prefix="opgauge-") as scratch:
        Path(scratch, REQUEST).write_bytes(msgpack.encode([each for each, _ in definitions]))
        command = [sys.executable, "-P", "-B", "-c", _LIST, scratch, json.dumps(sys.path, default=str)]
        done = subprocess.run(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        cases = []
        for number, (definition, source) in enumerate(definitions):
            if not (answer := Path(scratch, str(number))).exists():
                output = ends_of(done.stdout.decode(errors="replace").strip(), OUTPUT_CHARACTERS)
                raise OpgaugeError(f"{source}: its process ended with status {done.returncode}\n{output}".strip())
            listed = msgpack.decode(answer.read_bytes(), type=list[Listed] | str)
            if isinstance(listed, str):
                raise OpgaugeError(listed)
            cases += cases_of(definition, listed, source)
    return cases


def cases_of(definition: Definition, listed: Sequence[Listed], source: str) -> list[Case]:
    """A case for each call, and one more for its backward pass if it has one."""
    return [
        Case(
            id=case_id(op, f"{each.args}\n{definition.digest} {position}"),
            op=op,
            args=each.args,
            count=each.count if each.calls is None else min(sum(each.calls.values()), MAX_INTEGER),
            nbytes=each.nbytes,
            calls=tuple(sorted((model, min(count, MAX_INTEGER)) for model, count in (each.calls or {}).items())),
            source=source,
            name=each.name,
            definition=definition,
            position=position,
        )
        for op in (definition.name, definition.name + BACKWARD)
        for position, each in enumerate(listed)
        if each.has_gradients or op == definition.name
    ]
