"""Operators that take indices."""

from opgauge.ops.domains import Domain, Index
from opgauge.ops.rule import Accuracy, Named, Rule


def _rows_below(size: int, a: Named) -> dict[str, Domain]:
    return {"indices": Index(size, planted=(a.padding_idx,) if 0 <= a.padding_idx < size else ())}


def _along_dim(a: Named) -> dict[str, Domain]:
    return {"index": Index(a.self.shape[a.dim] if a.self.shape else 1)}


def _rows_looked_up(a: Named) -> dict[str, int]:
    return {"weight": a.indices.unique().numel() * a.weight.shape[1] * a.weight.element_size()}


RULES = {
    "embedding": Rule(
        accuracy=Accuracy.EXACT,
        values=lambda a: _rows_below(a.weight.shape[0], a),
        read_bytes=_rows_looked_up,
    ),
    "embedding_dense_backward": Rule(
        accuracy=Accuracy.SUM, values=lambda a: _rows_below(a.num_weights, a), terms=lambda a: a.indices.numel
    ),
    **dict.fromkeys(["gather", "index_select"], Rule(accuracy=Accuracy.EXACT, values=_along_dim)),
    **dict.fromkeys(["index_add", "scatter_add"], Rule(accuracy=Accuracy.SUM, values=_along_dim)),
}
