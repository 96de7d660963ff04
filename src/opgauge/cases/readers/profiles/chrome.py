"""This module reads the events of a Chrome trace, which `torch.profiler` writes with `export_chrome_trace`."""

from array import array
from collections.abc import Iterable
from typing import Any

import msgspec
import numpy as np

from opgauge.cases.readers.profiles.calls import Call, CallTable, Missing, Profile, dtype_of, tensor_of
from opgauge.records.errors import CaseFileError

# Old releases of PyTorch use the last two names.
_OPERATORS = ("cpu_op", "Operator", "operator")
_ON_A_GPU = ("kernel", "Kernel", "cuda_runtime")
_FIELDS = ("Input type", "Input Dims", "Input Strides", "Concrete Inputs")


def read_events(events: Iterable[Any]) -> Profile:
    table, threads, starts, durations = CallTable(), array("q"), array("d"), array("d")
    thread_numbers: dict[tuple[Any, Any], int] = {}
    uses_a_gpu = False
    for event in events:
        if (category := event.get("cat")) not in _OPERATORS or event.get("ph") != "X":
            if category == "Session":
                raise CaseFileError("an ONNX Runtime profile has no attributes: run `opgauge trace MODEL.onnx`")
            uses_a_gpu |= category in _ON_A_GPU
            continue
        args = event.get("args") or {}
        table.add(msgspec.msgpack.encode((event["name"], *map(args.get, _FIELDS))))
        threads.append(thread_numbers.setdefault((event.get("pid"), event.get("tid")), len(thread_numbers)))
        starts.append(float(event["ts"]))
        durations.append(float(event["dur"]))
    order = np.lexsort((-np.asarray(durations), np.asarray(starts), np.asarray(threads)))
    calls = [_call(*msgspec.msgpack.decode(each)) for each in table.indices]
    parents = _parents(*(np.asarray(each)[order].data for each in (threads, starts, durations)))
    return Profile(calls, np.asarray(table.events)[order].data, parents, uses_a_gpu)


def _parents(threads: Iterable[int], starts: Iterable[float], durations: Iterable[float]) -> "array[int]":
    """An event's parent is the innermost event of its thread that was still running."""
    parents = array("q")
    running: list[tuple[int, int, float]] = []
    for index, (thread, start, duration) in enumerate(zip(threads, starts, durations, strict=True)):
        # Times are rounded, so an event's ends can lie just outside its parent. Its middle does not.
        middle = start + duration / 2
        while running and (running[-1][1] != thread or running[-1][2] < middle):
            running.pop()
        parents.append(running[-1][0] if running else -1)
        running.append((index, thread, start + duration))
    return parents


def _call(name: str, types: Any, shapes: Any, strides: Any, texts: Any) -> Call:
    if not name.startswith("aten::") or types is None or shapes is None:
        return Call(name, None)
    absent = [None] * len(types)
    return Call(name, [_value(*each) for each in zip(types, shapes, strides or absent, texts or absent, strict=False)])


def _value(kind: str, shape: Any, stride: Any, text: str | None) -> Any:
    if dtype := dtype_of(kind):
        return tensor_of(shape, dtype, stride)
    if kind == "TensorList" and shape and all(type(each) is list for each in shape):
        strides = stride or [None] * len(shape)
        return [tensor_of(each, None, step) for each, step in zip(shape, strides, strict=True)]
    if not text:
        return Missing.VALUE if kind else Missing.BLANK
    try:
        if text.startswith("["):
            return [_number(each.strip()) for each in text[1:-1].split(",") if each]
        return _number(text)
    except ValueError:
        return Missing.VALUE


def _number(text: str) -> bool | int | float:
    if text in ("True", "False"):
        return text == "True"
    return int(text) if text.lstrip("-").isdigit() else float(text)
