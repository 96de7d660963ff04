"""Runs a definition's code, by the loader for its form."""

from collections.abc import Callable
from pathlib import Path

from opgauge.definitions.forms.callables import CallableDefinition
from opgauge.definitions.forms.kernelbench import KernelBenchTask
from opgauge.definitions.forms.python import PythonDefinition
from opgauge.definitions.forms.recorded import RecordedDefinition
from opgauge.definitions.forms.tasks.loader import JsonTask
from opgauge.definitions.loaded import LoadedDefinition
from opgauge.records.definition import Definition, Form
from opgauge.records.errors import Unjudgeable

_LOADERS: dict[Form, Callable[[Definition, Path], LoadedDefinition]] = {
    Form.PYTHON: PythonDefinition,
    Form.KERNELBENCH: KernelBenchTask,
    Form.JSON: JsonTask,
    Form.CALLABLE: CallableDefinition,
    Form.RECORDED: RecordedDefinition,
}


def load_definition(definition: Definition, scratch: Path) -> LoadedDefinition:
    """Raises BrokenDefinition if its code does. Its snapshot may be written under `scratch`."""
    if definition.snapshot is None:
        raise Unjudgeable(f"a run folder does not keep the code of {definition.name}; load its cases from their source")
    return _LOADERS[definition.form](definition, scratch / f"definition-{definition.digest}")
