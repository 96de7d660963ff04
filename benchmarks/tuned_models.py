"""Times five models' training steps, and Llama's decoding, in every stock set-up and with what `tune` chooses.

usage: python benchmarks/tuned_models.py OUT [--models NAME,...] [--side-by-side N] [--search N] [--eager] [--small]

It needs a GPU, timm, transformers and liger-kernel. Each variant of a model is a process of its own, and the one that
is tuned has a second process for eager mode. They compile side by side, and all others are paused while one times, and
while cuDNN searches. Every result is kept in OUT, so a second call resumes. `--small` shrinks the models and uses the
CPU, to try the script.
"""

import argparse
import gc
import json
import statistics
import sys
import time
import traceback
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from model_steps import MODELS, VISION, SetUp, Workload
from turns import Turns

import opgauge
from opgauge.tuning import timing, tune

MODES = ("eager", "default", "reduce-overhead")
LOSS_STEPS, SAMPLES, STEPS_IN_A_SAMPLE = 100, 9, 4

Results = dict[SetUp, dict[str, Any]]


def variants_of(model: str, is_small: bool) -> list[str]:
    """The first is the one that is tuned."""
    if model in VISION:
        return ["channels_last", "plain"]
    return ["plain", "liger", "liger_linear"] if model == "llama" and not is_small else ["plain"]


def stock_set_ups(model: str, variants: Sequence[str], is_small: bool) -> list[SetUp]:
    return [SetUp(model, mode, variant) for mode in MODES[: 2 if is_small else None] for variant in variants]


def stored(set_ups: Iterable[SetUp], out: Path) -> Results:
    files = {each: out / f"{each.name}.json" for each in set_ups}
    return {each: json.loads(file.read_text()) for each, file in files.items() if file.exists()}


def quickest(results: Results, modes: Sequence[str] = MODES) -> SetUp:
    return min((each for each in results if each.mode in modes), key=lambda each: results[each]["step_s"])


def jobs_of(models: Sequence[str], options: argparse.Namespace) -> list[tuple[str, ...]]:
    """A model, a variant and some modes for each process. Those that tune take longest, and so come first."""
    variants = {model: variants_of(model, options.small) for model in models}
    if options.eager:
        return [(model, variants[model][0], MODES[0]) for model in models]
    tuned = [(model, variants[model][0], *modes) for modes in (MODES[1:], MODES[:1]) for model in models]
    return tuned + [(model, variant, *MODES) for model in models for variant in variants[model][1:]]


def measure(set_up: SetUp, turns: Turns, options: argparse.Namespace, has_losses: bool) -> dict[str, Any]:
    work, run = Workload(set_up, options.small), options.out / f"{set_up.name}-run"
    timer, speedup = timing.StepTimer(work.step, work.device.type), None
    if set_up.is_tuned:
        with (
            mock.patch.object(tune, "execute", turns.alone()(tune.execute)),
            mock.patch.object(timing.StepTimer, "compare", turns.alone()(timing.StepTimer.compare)),
            # The closing profile decides nothing, and would need turns of its own.
            mock.patch.object(tune, "Remainder", return_value=mock.Mock(cases=[], total_s=0, shares=lambda _: [])),
        ):
            tuning = opgauge.tune(work.step, out=run, search=options.search)
        speedup = tuning.speedup if tuning.choices else None
    with opgauge.enable(run=run) if set_up.is_tuned else nullcontext():
        timer.warmed_up()
        with turns.alone():
            timer.warmed_up()
            samples = [timer.sample(STEPS_IN_A_SAMPLE) for _ in range(SAMPLES)]
        losses = work.losses(3 if options.small else LOSS_STEPS) if has_losses else []
    return {"step_s": statistics.median(samples), "samples": samples, "losses": losses, "speedup": speedup}


def measure_variant(options: argparse.Namespace, model: str, variant: str, *modes: str) -> None:
    """It tunes the quickest of these modes. A set-up that fails is named, and left out."""
    turns, began = Turns(options.out / "turns"), time.monotonic()
    stock = [each for each in stock_set_ups(model, [variant], options.small) if each.mode in modes]
    is_tuned = variant == variants_of(model, options.small)[0]

    def measure_each(set_ups: Sequence[SetUp]) -> None:
        for each in set_ups:
            if stored([each], options.out):
                continue
            try:
                result = measure(each, turns, options, is_tuned and not model.endswith("decode"))
            except Exception:
                print(f"{each.name} failed:", traceback.format_exc(), flush=True)
            else:
                (options.out / f"{each.name}.json").write_text(json.dumps(result))
                took_s = time.monotonic() - began
                print(f"{each.name}: {result['step_s'] * 1e3:.2f} ms, after {took_s:.0f} s", flush=True)
            torch.compiler.reset()
            gc.collect()
            torch.cuda.empty_cache()

    if model in VISION:
        # cuDNN times each algorithm just once, and the process keeps its choices.
        work = Workload(stock[0], options.small)
        with turns.alone():
            timing.StepTimer(work.step, work.device.type).sample(1)
        del work
    measure_each(stock)
    if is_tuned:
        measure_each([quickest(stored(stock, options.out))._replace(is_tuned=True)])


def report(model: str, options: argparse.Namespace) -> float | None:
    """Gives the speedup of the quicker tuned set-up over the quickest stock one."""
    variants = variants_of(model, options.small)
    stock = stored(stock_set_ups(model, variants, options.small), options.out)
    own = {each: result for each, result in stock.items() if each.variant == variants[0]}
    if not (ours := stored((each._replace(is_tuned=True) for each in own), options.out)):
        return None
    everything, eager = stock | ours, own[quickest(own, MODES[:1])]
    for each, result in everything.items():
        line = f"{each.name}: {result['step_s'] * 1e3:.2f} ms, {eager['step_s'] / result['step_s']:.3f}x eager"
        if each.is_tuned:
            own_gain = result["speedup"]
            line += f"; {own_gain:.3f}x its own stock set-up, taking turns" if own_gain else "; nothing was chosen"
        if gaps := [abs(a / b - 1) for a, b in zip(result["losses"], eager["losses"], strict=False)]:
            line += f"; losses from eager's by {statistics.mean(gaps):.3%} on average and {max(gaps):.3%} at most"
        print(line)
    best, rival = quickest(ours), quickest(stock)
    # Where nothing was chosen, the step is stock PyTorch's. Only the process that tuned it is slower.
    best = best if ours[best]["speedup"] else best._replace(is_tuned=False)
    speedup: float = stock[rival]["step_s"] / everything[best]["step_s"]
    print(f"{best.name} is {speedup:.3f}x {rival.name}\n")
    return speedup


def main(options: argparse.Namespace) -> None:
    models, turns = options.models.split(","), Turns(options.out / "turns")

    def in_a_process(job: Sequence[str]) -> None:
        with (options.out / f"{'-'.join(job[:3])}.log").open("a") as log:
            turns.run([sys.executable, *sys.argv, "--only", *job], log)

    pool = ThreadPoolExecutor(options.side_by_side)
    try:
        list(pool.map(in_a_process, jobs_of(models, options)))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
        turns.end_all()
    print("\nOn", "the CPU, with small models" if options.small else torch.cuda.get_device_name())
    speedups = {model: report(model, options) for model in models}
    if trained := [each for model, each in speedups.items() if each and not model.endswith("decode")]:
        print(f"geometric mean over {len(trained)} models: {statistics.geometric_mean(trained):.3f}x")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("--models", default=",".join(MODELS))
    parser.add_argument("--side-by-side", type=int, default=4, help="the processes at once; four fit in 80 GB")
    parser.add_argument("--search", type=int, default=0, help="the calls that `tune` generates for each kernel")
    parser.add_argument("--eager", action="store_true", help="times only the tuned variant, without torch.compile")
    parser.add_argument("--small", action="store_true")
    parser.add_argument("--only", nargs="+", help=argparse.SUPPRESS)
    parsed = parser.parse_args()
    parsed.out.mkdir(parents=True, exist_ok=True)
    if parsed.only:
        measure_variant(parsed, *parsed.only)
    else:
        main(parsed)
