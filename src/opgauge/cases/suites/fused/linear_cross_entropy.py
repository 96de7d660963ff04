"""A language model's head and its mean cross-entropy. A label of -100 is ignored.

The point of fusing them is memory: a kernel need never hold all the logits.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from .modern_steps import STEPS, merged
from .random_inputs import IGNORED, normal, token_labels


def reference(hidden: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    logits = torch.nn.functional.linear(hidden, weight)
    return torch.nn.functional.cross_entropy(logits.float(), labels, ignore_index=IGNORED)


CASES = merged(
    (21, 48, 250),
    (
        ((s.tokens, s.model.width, s.model.vocabulary), s.name, 1)
        for s in STEPS
        # Gemma 2 caps its logits.
        if s.trains and s.model.kind != "gemma2"
    ),
)
calls = list(CASES.values())


def cases() -> Iterator[tuple[object, ...]]:
    for tokens, width, vocabulary in CASES:
        weight = normal(vocabulary, width, std=2 * width**-0.5, grad=True)
        yield normal(tokens, width, grad=True), weight, token_labels(tokens, vocabulary)
