"""The file in a run folder that says what `tune` tried, and what it chose."""

from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct

from opgauge.records.errors import OpgaugeError
from opgauge.records.files import replacing
from opgauge.records.json_files import parse_json, read_text, validated

FORMAT_VERSION = 1
FILE_NAME = "tuning.json"
# The folder of each definition's calls.
CALLS_FOLDER = "calls"


class Host(Struct, frozen=True, kw_only=True):
    """A class of modules whose `forward` holds a definition's pattern, with the shapes of each call's tensors."""

    module: str
    name: str
    shapes: tuple[tuple[tuple[int, ...], ...], ...]


class Choice(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A kernel, and the cases of one operator that it is to get."""

    op: str
    kernel: str
    digest: str
    # The value of `kernels` that it was found under.
    source: str
    # The arguments of each case.
    cases: tuple[str, ...]
    # The calls of those cases in one step.
    calls: int
    # For a definition: its digest with the model's calls, and where eager mode finds it.
    definition: str | None = None
    hosts: tuple[Host, ...] = ()


class Trial(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What became of a choice when the step ran with it, on top of those that were kept before it."""

    choice: Choice
    outcome: Literal["kept", "no quicker", "changes the results", "fails"]
    detail: str = ""
    before_s: float | None = None
    after_s: float | None = None


class Tuning(Struct, frozen=True, kw_only=True):
    """The whole file. `step` is a hash of the step's calls, and of whether it is compiled."""

    format: int = FORMAT_VERSION
    device: str
    hardware: str
    torch: str
    step: str
    trials: tuple[Trial, ...] = ()
    # These are set at the end, when the kept choices are timed together beside stock PyTorch.
    stock_s: float | None = None
    tuned_s: float | None = None
    choices: tuple[Choice, ...] = ()

    @property
    def speedup(self) -> float:
        return self.stock_s / self.tuned_s if self.stock_s and self.tuned_s else 1.0


def read_tuning(folder: Path) -> Tuning | None:
    if not (file := folder / FILE_NAME).is_file():
        return None
    data = parse_json(read_text(file), file)
    if isinstance(data, dict) and (version := data.get("format")) != FORMAT_VERSION:
        raise OpgaugeError(f"{file}: it has format {version}, and this opgauge reads {FORMAT_VERSION}; upgrade it")
    return validated(data, Tuning, file)


def write_tuning(folder: Path, tuning: Tuning) -> None:
    with replacing(folder / FILE_NAME) as draft:
        folder.mkdir(parents=True, exist_ok=True)
        draft.write_bytes(msgspec.json.format(msgspec.json.encode(tuning)))
