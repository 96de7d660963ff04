"""The language models of the `modern` suite, and the steps that it records of each.

Keep every file in this folder stable. A case's id covers its definition and each file that it imports, comments
included, so an edit here gives every case of `fused` a new id, and earlier runs no longer resume or compare.
"""

from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple, TypeVar

Sizes = TypeVar("Sizes", bound=Hashable)


class Model(NamedTuple):
    """A model's published sizes. `kind` and `settings` are as a transformers config spells them."""

    kind: str
    width: int
    inner: int
    layers: int
    heads: int
    kv_heads: int
    vocabulary: int
    settings: dict[str, Any]

    @property
    def head_dim(self) -> int:
        return int(self.settings.get("head_dim", self.width // self.heads))

    @property
    def is_gemma(self) -> bool:
        return self.kind.startswith("gemma")

    @property
    def experts(self) -> int:
        """It is 0 for a dense model."""
        return int(self.settings.get("num_local_experts", self.settings.get("num_experts", 0)))

    @property
    def experts_per_token(self) -> int:
        return int(self.settings.get("num_experts_per_tok", 1))

    @property
    def mlp_width(self) -> int:
        """The inner width of the MLP, or of one expert."""
        return int(self.settings.get("moe_intermediate_size", self.inner))


_TIED = {"tie_word_embeddings": True}
_QWEN_EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True}
MODELS = {
    "llama-3.1-8b": Model("llama", 4096, 14336, 32, 32, 8, 128256, {}),
    "mistral-nemo-12b": Model("mistral", 5120, 14336, 40, 32, 8, 131072, {"head_dim": 128, "sliding_window": None}),
    "qwen2.5-7b": Model("qwen2", 3584, 18944, 28, 28, 4, 152064, {}),
    "qwen3-4b": Model("qwen3", 2560, 9728, 36, 32, 8, 151936, {"head_dim": 128, **_TIED}),
    "gemma-2-2b": Model("gemma2", 2304, 9216, 26, 8, 4, 256000, {"head_dim": 256}),
    "gemma-3-1b": Model("gemma3_text", 1152, 6912, 26, 4, 1, 262144, {"head_dim": 256, "sliding_window": 512}),
    "phi-3-mini": Model("phi3", 3072, 8192, 32, 32, 32, 32064, {}),
    "olmo-2-7b": Model("olmo2", 4096, 11008, 32, 32, 32, 100352, {}),
    "smollm3-3b": Model("smollm3", 2048, 11008, 36, 16, 4, 128256, _TIED),
    "mixtral-8x7b": Model("mixtral", 4096, 14336, 32, 32, 8, 32000, {"num_local_experts": 8, "num_experts_per_tok": 2}),
    "qwen3-30b-a3b": Model("qwen3_moe", 2048, 6144, 48, 32, 4, 151936, {"head_dim": 128, **_QWEN_EXPERTS}),
    "olmoe-1b-7b": Model("olmoe", 2048, 1024, 16, 16, 16, 50304, {"num_experts": 64, "num_experts_per_tok": 8}),
}
# Each mode's batch and length. In decode, the length is that of the cache, and each sequence gets one more token.
MODES = {"train": (2, 1024), "prefill": (1, 2048), "decode": (16, 1024)}


class Step(NamedTuple):
    """One model in one mode. `name` is as `modern` has it, such as `qwen3-4b/train`."""

    name: str
    model: Model
    mode: str
    batch: int
    # The new tokens of each sequence, and those that are cached before them.
    length: int
    cached: int

    @property
    def tokens(self) -> int:
        return self.batch * self.length

    @property
    def trains(self) -> bool:
        return self.mode == "train"


STEPS = [
    Step(f"{name}/{mode}", model, mode, batch, *((1, length) if mode == "decode" else (length, 0)))
    for name, model in MODELS.items()
    for mode, (batch, length) in MODES.items()
]


def merged(small: Sizes, uses: Iterable[tuple[Sizes, str, int]]) -> dict[Sizes, dict[str, int]]:
    """Each distinct case, with its calls by step. A use is a case's sizes, a step's name and its number of calls.

    The `small` case comes first. No model calls it: it is for a CPU, and for the search to start from.
    """
    cases: dict[Sizes, dict[str, int]] = {small: {}}
    for sizes, step, count in uses:
        calls = cases.setdefault(sizes, {})
        calls[step] = calls.get(step, 0) + count
    return cases
