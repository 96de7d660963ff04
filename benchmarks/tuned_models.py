"""Times five models' training steps, and Llama's decoding, in every stock set-up and with what `tune` chooses.

usage: python benchmarks/tuned_models.py OUT [--models NAME,...] [--side-by-side N] [--search N] [--small]

It needs a GPU, timm, transformers and liger-kernel. Each measurement is a process of its own, whose result is kept in
OUT, so a second call resumes. The processes compile side by side, and each has the GPU alone while it times. `--small`
shrinks the models and uses the CPU, to try the script.

A step is a forward and a backward pass. The losses come from 100 steps of AdamW on made-up data that can be learnt.
"""

import argparse
import fcntl
import itertools
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch

import opgauge
from opgauge.tuning import timing, tune

VISION = ("resnet50", "efficientnet_b0", "convnext_tiny")
MODELS = (*VISION, "llama", "gpt2", "llama-decode")
MODES = ("eager", "default", "reduce-overhead")
LLAMA = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "num_attention_heads": 32}
LLAMA |= {"num_key_value_heads": 8, "vocab_size": 128256, "tie_word_embeddings": True}
SMALL_LLAMA = LLAMA | {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1, "vocab_size": 4096}
LOSS_STEPS, WARM_UP_STEPS, SAMPLES, STEPS_IN_A_SAMPLE = 100, 20, 9, 4
DECODED_AFTER = 1024
# Without it, most gradients are subnormal in float16.
LOSS_SCALE = 256


class SetUp(NamedTuple):
    model: str
    mode: str
    # `channels_last`, `liger` or `plain`.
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
        torch.manual_seed(1)
        optimiser, found = torch.optim.AdamW(self.model.parameters(), eps=1e-8 * self._scale, fused=True), []
        for step in range(1, steps + 1):
            optimiser.param_groups[0]["lr"] = 1e-4 * min(step / WARM_UP_STEPS, 1)
            # Dropout must not change which batches are drawn.
            torch.manual_seed(step)
            self._fixed = self.batch()
            found.append(self.step().clone())
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), self._scale)
            optimiser.step()
        return list(map(float, found))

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

        if set_up.variant == "liger":
            from liger_kernel.transformers import apply_liger_kernel_to_llama

            apply_liger_kernel_to_llama()
        if set_up.model == "gpt2":
            config: Any = transformers.GPT2Config(n_layer=1 if self._is_small else 12, use_cache=False)
            self.model, shape = transformers.GPT2LMHeadModel(config).bfloat16(), (8, 1024)
        else:
            config = transformers.LlamaConfig(**SMALL_LLAMA if self._is_small else LLAMA, use_cache=False)
            self.model, shape = transformers.LlamaForCausalLM(config).bfloat16(), (2, 2048)
        count, length = (2, 8) if self._is_small else shape
        if set_up.model.endswith("decode"):
            return self._decoding(transformers.StaticCache(config, length + 1), min(length, DECODED_AFTER))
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


class Turns:
    """A lock on the GPU that processes share to compile, and hold alone to time."""

    def __init__(self, out: Path) -> None:
        self._file, self._turnstile = (out / "gpu.lock").open("a"), (out / "turnstile.lock").open("a")
        self._take(fcntl.LOCK_SH)

    @contextmanager
    def alone(self) -> Iterator[None]:
        self._take(fcntl.LOCK_EX)
        try:
            yield
        finally:
            self._take(fcntl.LOCK_SH)

    def _take(self, kind: int) -> None:
        """A process shares the GPU again only once nobody waits to have it alone, so that they all compile together."""
        fcntl.flock(self._file, fcntl.LOCK_UN)
        fcntl.flock(self._turnstile, fcntl.LOCK_SH if kind == fcntl.LOCK_EX else fcntl.LOCK_EX)
        fcntl.flock(self._file, kind)
        fcntl.flock(self._turnstile, fcntl.LOCK_UN)


def measure(set_up: SetUp, out: Path, is_small: bool, search: int) -> None:
    turns, work, run = Turns(out), Workload(set_up, is_small), out / f"{set_up.name}-run"
    if set_up.is_tuned:
        with (
            mock.patch.object(tune, "execute", turns.alone()(tune.execute)),
            mock.patch.object(timing.StepTimer, "compare", turns.alone()(timing.StepTimer.compare)),
        ):
            opgauge.tune(work.step, out=run, search=search)
    with opgauge.enable(run=run) if set_up.is_tuned else nullcontext():
        timer = timing.StepTimer(work.step, work.device.type)
        timer.warmed_up()
        with turns.alone():
            step_s = statistics.median(timer.sample(STEPS_IN_A_SAMPLE) for _ in range(SAMPLES))
        losses = [] if set_up.model.endswith("decode") else work.losses(3 if is_small else LOSS_STEPS)
    (out / f"{set_up.name}.json").write_text(json.dumps({"step_s": step_s, "losses": losses}))


def measured(set_ups: list[SetUp], options: argparse.Namespace) -> dict[SetUp, dict[str, Any]]:
    """A set-up that fails is named, and left out."""

    def in_a_process(set_up: SetUp) -> dict[str, Any] | None:
        result, log, began = options.out / f"{set_up.name}.json", options.out / f"{set_up.name}.log", time.monotonic()
        if not result.exists():
            with log.open("w") as opened:
                command = [sys.executable, *sys.argv, "--only", json.dumps(set_up)]
                subprocess.run(command, stdout=opened, stderr=subprocess.STDOUT, check=False)
        found = json.loads(result.read_text()) if result.exists() else None
        outcome = f"{found['step_s'] * 1e3:.2f} ms" if found else f"failed, see {log}"
        print(f"{set_up.name}: {outcome} (after {time.monotonic() - began:.0f} s)", flush=True)
        return found

    with ThreadPoolExecutor(options.side_by_side) as pool:
        return {set_up: found for set_up, found in zip(set_ups, pool.map(in_a_process, set_ups), strict=True) if found}


def largest_gap(losses: list[float], eager: list[float]) -> float:
    return max(abs(own / other - 1) for own, other in zip(losses, eager, strict=True))


def main(options: argparse.Namespace) -> None:
    models, modes = options.models.split(","), MODES[:2] if options.small else MODES
    others = dict.fromkeys(VISION, "channels_last") | ({} if options.small else {"llama": "liger"})
    set_ups = [
        SetUp(model, mode, variant)
        for model, mode in itertools.product(models, modes)
        for variant in ("plain", *([others[model]] if model in others else []))
    ]
    stock = measured(set_ups, options)

    def quickest(model: str, *, is_eager: bool = False, has_liger: bool = True) -> SetUp:
        own = (each for each in stock if each.model == model and (each.mode == "eager" or not is_eager))
        return min(
            (each for each in own if has_liger or each.variant != "liger"), key=lambda each: stock[each]["step_s"]
        )

    ours = {
        (model, is_eager): quickest(model, is_eager=is_eager, has_liger=False)._replace(is_tuned=True)
        for model, is_eager in itertools.product(models, (False, True))
        if SetUp(model, "eager", "plain") in stock
    }
    tuned, speedups = measured(list(dict.fromkeys(ours.values())), options), []
    print("\nOn", "the CPU, with small models" if options.small else torch.cuda.get_device_name())
    for (model, is_eager), set_up in ours.items():
        if set_up not in tuned:
            continue
        rival = quickest(model, is_eager=is_eager, has_liger=not is_eager)
        speedup = stock[rival]["step_s"] / tuned[set_up]["step_s"]
        speedups += [] if is_eager or model.endswith("decode") else [speedup]
        eager, compiled = (stock.get(set_up._replace(mode=mode, is_tuned=False)) for mode in MODES[:2])
        gaps = [
            f"{name} {largest_gap(each['losses'], eager['losses']):.2%}"
            for name, each in (("ours", tuned[set_up]), ("torch.compile's", compiled))
            if each and eager and eager["losses"]
        ]
        print(
            f"{set_up.name}: {speedup:.3f}x {rival.name}",
            *([f"largest gap from eager's losses: {', '.join(gaps)}"] if gaps else []),
            sep="; ",
        )
    if speedups:
        print(f"geometric mean over {len(speedups)} models: {statistics.geometric_mean(speedups):.3f}x")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("--models", default=",".join(MODELS))
    parser.add_argument("--side-by-side", type=int, default=4)
    parser.add_argument("--search", type=int, default=0, help="the calls that `tune` generates for each kernel")
    parser.add_argument("--small", action="store_true")
    parser.add_argument("--only", help=argparse.SUPPRESS)
    parsed = parser.parse_args()
    parsed.out.mkdir(parents=True, exist_ok=True)
    if parsed.only:
        measure(SetUp(*json.loads(parsed.only)), parsed.out, parsed.small, parsed.search)
    else:
        main(parsed)
