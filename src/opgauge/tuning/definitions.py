"""Finds the definitions to look for in a step, and writes the step's calls of each as a source of cases."""

import logging
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from msgspec import msgpack
from torch import Tensor

from opgauge.cases.sources import FUSED_FOLDER
from opgauge.definitions import model_calls
from opgauge.definitions.finding import find_definitions
from opgauge.definitions.model_calls import ModelCall, ModelCalls
from opgauge.deploy.patterns.reference import Reference
from opgauge.ops.dispatch import tensors_in
from opgauge.records.definition import Definition, Form
from opgauge.records.errors import OpgaugeError
from opgauge.records.files import replacing
from opgauge.store.tuning import CALLS_FOLDER

log = logging.getLogger(__name__)


def definitions_for(sources: Sequence[str | os.PathLike[str]]) -> list[Definition]:
    """The user's own, and those of the `fused` suite whose names they do not take."""
    found = {each.name: each for _, each in find_definitions(FUSED_FOLDER).definitions}
    for source in sources:
        try:
            own = [each for _, each in find_definitions(Path(source)).definitions]
        except OSError as error:
            raise OpgaugeError(f"{error.filename or source}: {error.strerror}") from None
        if not own or any(each.form is not Form.PYTHON for each in own):
            raise OpgaugeError(f"{source}: expected a Python file with `reference` and `cases`, or a folder of those")
        found |= {each.name: each for each in own}
    return list(found.values())


def write_calls(folder: Path, reference: Reference, calls: Sequence[ModelCall], model: str) -> Path:
    """A file that has the same calls is left as it is. Its values would differ, and so make every case a new one."""
    file, own = folder / CALLS_FOLDER / f"{reference.name}{model_calls.SUFFIX}", Path(reference.defined.loaded.path)
    sizes = [sum(map(Tensor.numel, tensors_in((each.positional, dict(each.keyword))))) for each in reference.examples]
    new = ModelCalls(
        definition=own.name if own.parent == FUSED_FOLDER else str(own),
        model=model,
        calls=sorted(calls, key=lambda each: each.args),
        smallest=sizes.index(min(sizes)),
    )
    with suppress(OSError, OpgaugeError):
        if _outline(model_calls.decoded(file.read_bytes(), file)) == _outline(new):
            return file
    with replacing(file) as draft:
        file.parent.mkdir(parents=True, exist_ok=True)
        draft.write_bytes(msgpack.encode(new))
    return file


def _outline(file: ModelCalls) -> object:
    return file.definition, file.model, file.smallest, [(each.args, each.like, each.count) for each in file.calls]
