"""Times five models' training steps, and Llama's decoding, in every stock set-up and with what `tune` chooses.

usage: python benchmarks/tuned_models.py OUT [--models NAME,...] [--side-by-side N] [--search N] [--small]

It needs a GPU, timm, transformers and liger-kernel. Each model is a process of its own, and so is Liger's Llama. They
compile side by side, and each has the GPU alone while it times, and while cuDNN searches. Every result is kept in OUT,
so a second call resumes. `--small` shrinks the models and uses the CPU, to try the script.

A step is a forward and a backward pass. The losses come from 100 steps of AdamW on made-up data that can be learnt.
"""

import argparse
import fcntl
import gc
import json
import statistics
import subprocess
import sys
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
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
        """A step updates no weight, so they start from the same ones in every set-up."""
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
            # Otherwise it logs a warning, which breaks the graph.
            self.model.loss_type = "ForCausalLM"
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


def measure(set_up: SetUp, turns: Turns, options: argparse.Namespace, has_losses: bool) -> dict[str, Any]:
    work, run = Workload(set_up, options.small), options.out / f"{set_up.name}-run"
    timer = timing.StepTimer(work.step, work.device.type)
    if set_up.is_tuned:
        with (
            mock.patch.object(tune, "execute", turns.alone()(tune.execute)),
            mock.patch.object(timing.StepTimer, "compare", turns.alone()(timing.StepTimer.compare)),
        ):
            opgauge.tune(work.step, out=run, search=options.search)
    with opgauge.enable(run=run) if set_up.is_tuned else nullcontext():
        if set_up.mode != "eager":
            timer.warmed_up()
        with turns.alone():
            timer.warmed_up()
            step_s = statistics.median(timer.sample(STEPS_IN_A_SAMPLE) for _ in range(SAMPLES))
        return {"step_s": step_s, "losses": work.losses(3 if options.small else LOSS_STEPS) if has_losses else []}


def stock_set_ups(model: str, variants: Sequence[str], is_small: bool) -> list[SetUp]:
    return [SetUp(model, mode, variant) for mode in MODES[: 2 if is_small else None] for variant in variants]


def stored(set_ups: Iterable[SetUp], out: Path) -> dict[SetUp, dict[str, Any]]:
    files = {each: out / f"{each.name}.json" for each in set_ups}
    return {each: json.loads(file.read_text()) for each, file in files.items() if file.exists()}


def quickest(results: dict[SetUp, dict[str, Any]], *, is_eager: bool) -> SetUp:
    own = (each for each in results if each.mode == "eager" or not is_eager)
    return min(own, key=lambda each: results[each]["step_s"])


def tuned_set_ups(stock: dict[SetUp, dict[str, Any]]) -> list[SetUp]:
    """Gives the one that is compared with every stock set-up, and the one that is compared with the eager ones."""
    own = {each: result for each, result in stock.items() if each.variant != "liger"}
    return [quickest(own, is_eager=is_eager)._replace(is_tuned=True) for is_eager in (False, True)]


def measure_model(model: str, variants: Sequence[str], options: argparse.Namespace) -> None:
    """A set-up that fails is named, and left out."""
    turns, began, stock = Turns(options.out), time.monotonic(), stock_set_ups(model, variants, options.small)

    def measure_each(set_ups: Sequence[SetUp]) -> None:
        for each in set_ups:
            if stored([each], options.out):
                continue
            has_losses = not model.endswith("decode") and each.variant != "liger"
            try:
                result = measure(each, turns, options, has_losses and (each.is_tuned or each.mode in MODES[:2]))
            except Exception:
                print(f"{each.name} failed:", traceback.format_exc(), flush=True)
            else:
                (options.out / f"{each.name}.json").write_text(json.dumps(result))
                took_s = time.monotonic() - began
                print(f"{each.name}: {result['step_s'] * 1e3:.2f} ms, after {took_s:.0f} s", flush=True)
            torch.compiler.reset()
            gc.collect()
            torch.cuda.empty_cache()

    # cuDNN times each algorithm just once, and the process keeps its choices.
    for variant in variants if model in VISION else ():
        work = Workload(SetUp(model, "eager", variant), options.small)
        with turns.alone():
            timing.StepTimer(work.step, work.device.type).sample(1)
        del work
    measure_each(stock)
    if "liger" not in variants:
        measure_each(tuned_set_ups(stored(stock, options.out)))


def largest_gap(losses: list[float], eager: list[float]) -> float:
    return max(abs(own / other - 1) for own, other in zip(losses, eager, strict=True))


def report(model: str, variants: Sequence[str], options: argparse.Namespace) -> float | None:
    """Gives the speedup over the best stock set-up."""
    stock, speedups = stored(stock_set_ups(model, variants, options.small), options.out), {}
    for is_eager, set_up in zip((False, True), tuned_set_ups(stock), strict=True):
        if not (ours := stored([set_up], options.out).get(set_up)):
            continue
        rivals = {each: result for each, result in stock.items() if not (is_eager and each.variant == "liger")}
        rival = quickest(rivals, is_eager=is_eager)
        speedups[is_eager] = stock[rival]["step_s"] / ours["step_s"]
        eager, compiled = (stock.get(set_up._replace(mode=mode, is_tuned=False)) for mode in MODES[:2])
        gaps = [
            f"{name} {largest_gap(each['losses'], eager['losses']):.2%}"
            for name, each in (("ours", ours), ("torch.compile's", compiled))
            if each and eager and eager["losses"]
        ]
        print(
            f"{set_up.name}: {speedups[is_eager]:.3f}x {rival.name}",
            *([f"largest gap from eager's losses: {', '.join(gaps)}"] if gaps else []),
            sep="; ",
        )
    return speedups.get(False)


def main(options: argparse.Namespace) -> None:
    models = {each: ["plain", *["channels_last"] * (each in VISION)] for each in options.models.split(",")}
    ligers = [] if options.small or "llama" not in models else ["liger"]

    def in_a_process(job: tuple[str, list[str]]) -> None:
        with (options.out / f"{job[0]}-{job[1][0]}.log").open("a") as log:
            subprocess.run([sys.executable, *sys.argv, "--only", json.dumps(job)], stderr=log, check=False)

    with ThreadPoolExecutor(options.side_by_side) as pool:
        list(pool.map(in_a_process, [*models.items(), *([("llama", ligers)] if ligers else [])]))
    print("\nOn", "the CPU, with small models" if options.small else torch.cuda.get_device_name())
    speedups = {
        model: report(model, [*variants, *ligers * (model == "llama")], options) for model, variants in models.items()
    }
    if trained := [each for model, each in speedups.items() if each and not model.endswith("decode")]:
        print(f"geometric mean over {len(trained)} models: {statistics.geometric_mean(trained):.3f}x")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("--models", default=",".join(MODELS))
    parser.add_argument("--side-by-side", type=int, default=7, help="the processes at once; fewer need less memory")
    parser.add_argument("--search", type=int, default=0, help="the calls that `tune` generates for each kernel")
    parser.add_argument("--small", action="store_true")
    parser.add_argument("--only", help=argparse.SUPPRESS)
    parsed = parser.parse_args()
    parsed.out.mkdir(parents=True, exist_ok=True)
    if parsed.only:
        measure_model(*json.loads(parsed.only), parsed)
    else:
        main(parsed)
