"""The models that tuned_models.py times. A step is a forward and a backward pass on made-up data that can be learnt."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

VISION = ("resnet50", "efficientnet_b0", "convnext_tiny")
MODELS = ("llama", *VISION, "gpt2", "llama-decode")
LLAMA = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "num_attention_heads": 32}
LLAMA |= {"num_key_value_heads": 8, "vocab_size": 128256, "tie_word_embeddings": True}
SMALL_LLAMA = LLAMA | {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1, "vocab_size": 4096}
WARM_UP_STEPS = 20
DECODED_AFTER = 1024
# Without it, most gradients are subnormal in float16.
LOSS_SCALE = 256


class SetUp(NamedTuple):
    model: str
    mode: str
    # `plain`, `channels_last`, `liger`, or `liger_linear` for Liger with its fused linear cross-entropy.
    variant: str
    is_tuned: bool = False

    @property
    def name(self) -> str:
        return "-".join([*self[:3], *(["tuned"] if self.is_tuned else [])])


class Workload:
    """A model in one set-up. `loss` is a function of a batch, and `batch` draws one."""

    def __init__(self, set_up: SetUp, is_small: bool) -> None:
        self.device, self._is_small = torch.device("cpu" if is_small else "cuda"), is_small
        torch.manual_seed(0)
        torch.backends.cudnn.benchmark = True
        with self.device:
            loss = self._vision(set_up) if set_up.model in VISION else self._language(set_up)
        self.loss = loss if set_up.mode == "eager" else torch.compile(loss, mode=set_up.mode)
        self._fixed, self._decodes = self.batch(), set_up.model.endswith("decode")
        self._scale = LOSS_SCALE if set_up.model in VISION else 1

    def step(self) -> torch.Tensor:
        torch.compiler.cudagraph_mark_step_begin()
        self.model.zero_grad()
        with torch.set_grad_enabled(not self._decodes):
            loss = self.loss(*self._fixed)
        if not self._decodes:
            (loss * self._scale).backward()
        return loss.detach()

    def losses(self, steps: int) -> list[float]:
        """A step updates no weight, so they start from the same ones in every set-up."""
        torch.manual_seed(1)
        optimiser, found = torch.optim.AdamW(self.model.parameters(), eps=1e-8 * self._scale, fused=True), []
        for step in range(1, steps + 1):
            optimiser.param_groups[0]["lr"] = 1e-4 * min(step / WARM_UP_STEPS, 1)
            # Dropout must not change which batches are drawn.
            torch.manual_seed(step)
            self._fixed = self.batch()
            found.append(float(self.step()))
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), self._scale)
            optimiser.step()
        return found

    def _vision(self, set_up: SetUp) -> Callable[..., torch.Tensor]:
        import timm

        layout = torch.channels_last if set_up.variant == "channels_last" else torch.contiguous_format
        self.model = timm.create_model(set_up.model).to(memory_format=layout)
        count, side = (2, 32) if self._is_small else (128, 224)
        patterns = torch.randn(100, 3, 8, 8).repeat(1, 1, side // 8, side // 8)

        def batch() -> tuple[torch.Tensor, ...]:
            labels = torch.randint(100, (count,), device=self.device)
            return (patterns[labels] + 2 * torch.randn_like(patterns[labels])).contiguous(memory_format=layout), labels

        def loss(images: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
            with torch.autocast(self.device.type, torch.float16, enabled=not self._is_small):
                return torch.nn.functional.cross_entropy(self.model(images), labels)

        self.batch = batch
        return loss

    def _language(self, set_up: SetUp) -> Callable[..., torch.Tensor]:
        import transformers

        if set_up.variant.startswith("liger"):
            from liger_kernel.transformers import apply_liger_kernel_to_llama

            is_linear = set_up.variant == "liger_linear"
            apply_liger_kernel_to_llama(cross_entropy=not is_linear, fused_linear_cross_entropy=is_linear)
        if set_up.model == "gpt2":
            config: Any = transformers.GPT2Config(n_layer=1 if self._is_small else 12, use_cache=False)
            self.model, shape = transformers.GPT2LMHeadModel(config).bfloat16(), (8, 1024)
            # Otherwise it logs a warning, which breaks the graph.
            self.model.loss_type = "ForCausalLM"
        else:
            config = transformers.LlamaConfig(**SMALL_LLAMA if self._is_small else LLAMA, use_cache=False)
            self.model, shape = transformers.LlamaForCausalLM(config).bfloat16(), (2, 2048)
        count, length = (2, 8) if self._is_small else shape
        if set_up.model.endswith("decode"):
            return self._decoding(transformers.StaticCache(config, length + 1), min(length, DECODED_AFTER))
        if set_up.mode != "eager":
            # A compiled model would make an explicit causal mask, which slows attention down. This name has no masks.
            transformers.AttentionInterface.register("causal", transformers.AttentionInterface()["sdpa"])
            self.model.set_attn_implementation("causal")
        places = 7 * torch.arange(length)
        self.batch = lambda: ((torch.randint(4096, (count, 1), device=self.device) + places) % 4096,)
        return lambda tokens: self.model(tokens, labels=tokens).loss

    def _decoding(self, cache: Any, length: int) -> Callable[..., torch.Tensor]:
        """Each step makes the same token, after a prompt that is in the cache."""
        with torch.no_grad():
            self.model.eval()(torch.randint(4096, (1, length)), past_key_values=cache, use_cache=True)
        self.batch = lambda: (torch.randint(4096, (1, 1), device=self.device),)

        def logits(token: torch.Tensor) -> torch.Tensor:
            for layer in cache.layers:
                layer.cumulative_length.fill_(length)
            return self.model(token, past_key_values=cache, use_cache=True).logits

        return logits
