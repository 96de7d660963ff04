"""The mean cross-entropy of a language model's logits, in float32. A label of -100 is ignored."""

from collections.abc import Iterator

import torch
from torch import Tensor

from .modern_steps import STEPS, merged
from .random_inputs import IGNORED, normal, token_labels


def reference(logits: Tensor, labels: Tensor) -> Tensor:
    return torch.nn.functional.cross_entropy(logits.float(), labels, ignore_index=IGNORED)


# Liger writes the gradient over the logits, in the forward pass.
scratch = ("logits",)

CASES = merged(
    (21, 250), (((s.tokens, s.model.vocabulary), s.name, 1) for s in STEPS if s.trains and s.model.kind != "gemma2")
)
calls = list(CASES.values())


def cases() -> Iterator[tuple[object, ...]]:
    for tokens, vocabulary in CASES:
        yield normal(tokens, vocabulary, std=2.0, grad=True), token_labels(tokens, vocabulary)
