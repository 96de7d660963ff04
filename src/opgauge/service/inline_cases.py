"""The cases that a client spells out.

A case's baseline runs outside the sandbox, and some operators open the file that a string names, as `aten.from_file`
and `aten.save` do. So a client may call only ATen's and ONNX's operators, and pass a string only where it is known to
be an option. An operator that a later release adds gets no strings until it is listed here.
"""

import re
from collections.abc import Sequence

from opgauge.cases.merging.rows import operator_name
from opgauge.cases.merging.size import stated_output_bytes
from opgauge.records.argument_text import parse_arguments
from opgauge.records.arguments import MAX_INTEGER, ONNX_DOMAINS, Arguments
from opgauge.records.case import Case, case_id
from opgauge.records.errors import OpgaugeError
from opgauge.service.schemas import InlineCase

_ATEN_WITH_OPTIONS = re.compile(
    r"aten\._?(conv[123]d|convolution_mode|div|divide|einsum|fft_\w+|gelu|gelu_backward|index_reduce|linalg_\w+"
    r"|meshgrid|mixed_dtypes_linear|(nan)?quantile|pad|pad_sequence|scatter|scatter_reduce|searchsorted"
    r"|segment_reduce|segment_reduce_backward|sparse_\w+|stft|(functional_)?assert_\w+)_?\."
)
_ONNX_OPTIONS = re.compile(
    r"(\w+_)?(activations?|approximate|auto_pad|direction|dtype|equation|format|layout|metric|mode|policy|reduction"
    r"|rule|to|type)"
)
_DEVICE = re.compile(r"(torch\.device\(')?(cpu|cuda)(:\d+)?('\))?")


def inline_cases(given: Sequence[InlineCase]) -> list[Case]:
    """The distinct cases. Raises OpgaugeError, with the place and the cause, for one that is not allowed."""
    cases = {}
    for position, each in enumerate(given):
        try:
            case = _case(each)
        except ValueError as error:
            raise OpgaugeError(f"cases.{position}: {error}") from None
        cases[case.id] = case
    return list(cases.values())


def _case(given: InlineCase) -> Case:
    """The readers of files keep the texts that they have parsed, which a service that runs for weeks must not do."""
    op = operator_name(given.op) if "." in given.op or "::" in given.op else given.op
    if not op.startswith(("aten.", *ONNX_DOMAINS)):
        raise ValueError(
            f"{op!r} is not an operator of ATen or ONNX, such as aten.add.Tensor; for a definition, give `op` alone"
        )
    # Text that was copied from a web page has no-break spaces.
    arguments = parse_arguments(given.args.replace("\u00a0", " "))
    if strings := _unknown_strings(op, arguments):
        raise ValueError(f"the service does not pass the string {strings[0][:80]!r} to {op}, since it may name a file")
    args = str(arguments)
    # Strides can make a tensor's storage much larger than its elements.
    stored = sum(max(each.numel, each.span) * each.dtype.itemsize for each in arguments.tensors())
    nbytes = min(max(stored, stated_output_bytes(op, args)), MAX_INTEGER)
    return Case(id=case_id(op, args), op=op, args=args, count=1, nbytes=nbytes)


def _unknown_strings(op: str, arguments: Arguments) -> list[str]:
    if _ATEN_WITH_OPTIONS.match(op):
        return []
    values: list[object] = []
    if op.startswith(ONNX_DOMAINS):
        others = {name: value for name, value in arguments.keyword.items() if not _ONNX_OPTIONS.fullmatch(name)}
        Arguments(arguments.positional, others).map(values.append)
        return [value for value in values if isinstance(value, str)]
    arguments.map(values.append)
    # Even `cpu` is a file's name to these.
    has_devices = not op.startswith(("aten.from_file.", "aten.save."))
    return [value for value in values if isinstance(value, str) and not (has_devices and _DEVICE.fullmatch(value))]
