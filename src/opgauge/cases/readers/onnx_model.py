"""This module reads the nodes of an .onnx file as cases, and says what it has left out."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

from opgauge.cases.merging.rows import CaseCollector, Row
from opgauge.cases.sources import source_of
from opgauge.records.case import Case
from opgauge.records.errors import OpgaugeError, missing_extra

try:
    import onnx
    import onnx.inliner

    from opgauge.cases.readers.onnx_graph import MISFIT, UNKNOWN_SHAPE, GraphWalk, Visit
    from opgauge.cases.readers.onnx_inputs import ModelInputs, Sizes
except ModuleNotFoundError:
    raise OpgaugeError(missing_extra("tracing an .onnx file", "onnx")) from None

log = logging.getLogger(__name__)

MOST_CAUSE_CHARACTERS = 400
MOST_LISTED = 8
_LFS_POINTER = b"version https://git-lfs"


def read_onnx_model(
    path: Path, name: str, *, batch: int, length: int, decodes: bool = False, sizes: Mapping[str, int] | None = None
) -> tuple[list[Case], str | None]:
    """Returns the cases and, if they leave out most of the model's work, a clause that says so."""
    model = _load(path)
    weights = {tensor.name for tensor in model.graph.initializer}
    ports = [port for port in model.graph.input if port.name not in weights]
    inputs = ModelInputs(ports, Sizes(batch=batch, length=length, decodes=decodes, by_name=sizes or {}))
    walk, collector = GraphWalk(model, path.parent, inputs), CaseCollector()
    for visit in walk.visits:
        if not visit.reason:
            collector.add(Row(f"node {visit.node.name}", visit.op, visit.args, name, 1), source_of(path))
    _warn(path, walk, inputs)
    return collector.cases(), _shortfall(walk.visits)


def _load(path: Path) -> onnx.ModelProto:
    try:
        with path.open("rb") as file:
            is_pointer = file.read(len(_LFS_POINTER)) == _LFS_POINTER
    except OSError as error:
        raise OpgaugeError(f"{path}: {error.strerror}") from None
    if is_pointer:
        raise OpgaugeError(f"{path} is a Git LFS pointer; run git lfs pull")
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
        model = onnx.inliner.inline_local_functions(model) if model.functions else model
    except Exception as error:
        raise OpgaugeError(f"{path}: not an ONNX model: {error}") from None
    if not model.graph.node:
        raise OpgaugeError(f"{path}: not an ONNX model: it has no nodes")
    return model


def _warn(path: Path, walk: GraphWalk, inputs: ModelInputs) -> None:
    left_out = Counter((visit.node.op_type, visit.reason) for visit in walk.visits if visit.reason)
    if not left_out:
        return
    causes_first = sorted(left_out.most_common(), key=lambda each: each[0][1] == UNKNOWN_SHAPE)
    listed = [f"{count} {op} for {reason}" for (op, reason), count in causes_first[:MOST_LISTED]]
    others = sum(count for _, count in causes_first[MOST_LISTED:])
    log.warning("%s: left out %s%s", path, ", ".join(listed), f", and {others:,} more" if others else "")
    if walk.failure is not None:
        log.warning("%s: the first cause: %s", path, " ".join(walk.failure.split())[:MOST_CAUSE_CHARACTERS])
    if inputs.chosen and any(reason == MISFIT for _, reason in left_out):
        chosen = ", ".join(f"{name}={size}" for name, size in inputs.chosen.items())
        log.warning("%s: its open sizes were %s; --size NAME=N sets one", path, chosen)


def _shortfall(visits: Sequence[Visit]) -> str | None:
    """The work of a node of unknown shapes is unknown too, so nodes and weights are counted instead."""
    lost, lost_weights = (sum(getattr(each, name) for each in visits if each.reason) for name in ("nodes", "weights"))
    nodes, weights = sum(each.nodes for each in visits), sum(each.weights for each in visits)
    if 2 * lost <= nodes and 2 * lost_weights <= weights:
        return None
    share = f", which use {lost_weights / weights:.0%} of its weights" if weights else ""
    return f"the cases leave out most of its work: {lost:,} of its {nodes:,} nodes{share}"
