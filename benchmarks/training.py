"""Trains ResNet-50 and GPT-2 from one seed: eagerly twice, with the whole library enabled, and with what won in a run.

usage: python benchmarks/training.py OUT [STEPS]. Needs a GPU, torchvision and transformers.

The data are made up, but can be learnt: an image is its class's pattern plus noise, and a token follows from the last.
"""

import itertools
import statistics
import sys
import time
import timeit
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from pathlib import Path

import torch
import torchvision
import transformers

import opgauge

Losses = Iterator[torch.Tensor]

# Without a warm-up and clipping, two eager runs of GPT-2 end up to 29% apart, and a comparison would show nothing.
WARM_UP_STEPS = 20
LARGEST_NORM = 1.0


def steps_of(model: torch.nn.Module, loss_of: Callable[[], torch.Tensor], dtype: torch.dtype, rate: float) -> Losses:
    optimiser = torch.optim.AdamW(model.parameters(), lr=rate, fused=True)
    scaler = torch.amp.GradScaler(init_scale=1024, enabled=dtype is torch.float16)
    for step in itertools.count(1):
        optimiser.param_groups[0]["lr"] = rate * min(step / WARM_UP_STEPS, 1)
        with torch.autocast("cuda", dtype):
            loss = loss_of()
        scaler.scale(loss).backward()
        scaler.unscale_(optimiser)
        torch.nn.utils.clip_grad_norm_(model.parameters(), LARGEST_NORM)
        scaler.step(optimiser)
        scaler.update()
        optimiser.zero_grad()
        yield loss.detach()


def resnet() -> Losses:
    with torch.device("cuda"):
        model = torchvision.models.resnet50(num_classes=100, zero_init_residual=True)
        patterns = torch.randn(100, 3, 7, 7).repeat(1, 1, 32, 32)

    def loss_of() -> torch.Tensor:
        labels = torch.randint(100, (128,), device="cuda")
        images = patterns[labels] + 2 * torch.randn(128, 3, 224, 224, device="cuda")
        return torch.nn.functional.cross_entropy(model(images), labels)

    return steps_of(model, loss_of, torch.float16, 5e-5)


def gpt2() -> Losses:
    with torch.device("cuda"):
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=50304, use_cache=False))

    def loss_of() -> torch.Tensor:
        tokens = (torch.randint(4096, (8, 1), device="cuda") + 7 * torch.arange(1024, device="cuda")) % 4096
        return model(tokens, labels=tokens).loss

    return steps_of(model, loss_of, torch.bfloat16, 1e-4)


def train(make: Callable[[], Losses], steps: int) -> tuple[list[float], float]:
    """The losses, and the median time of a step. Steps are not waited for, so the host can run ahead."""
    torch.manual_seed(0)
    losses, marks = [], []
    for loss, _ in zip(make(), range(steps), strict=False):
        losses.append(loss)
        marks.append(torch.cuda.Event(enable_timing=True))
        marks[-1].record()
    torch.cuda.synchronize()
    return [float(loss) for loss in losses], statistics.median(
        map(torch.cuda.Event.elapsed_time, marks[:-1], marks[1:])
    )


def dispatch_cost() -> float:
    """The library's `new_empty` only allocates, as ATen's does, so what it adds is mostly the detour."""
    like = torch.ones(2, device="cuda")
    plain = min(timeit.repeat(lambda: like.new_empty(4), number=1000, repeat=5))
    with opgauge.enable(ops="new_empty"):
        return (min(timeit.repeat(lambda: like.new_empty(4), number=1000, repeat=5)) - plain) / 1000


def main(out: Path, steps: int) -> None:
    out.mkdir(parents=True, exist_ok=True)
    for make in (resnet, gpt2):
        losses = make()
        with opgauge.trace(make.__name__) as recording:
            next(losses)
        recording.save(out / f"{make.__name__}.txt")
    del losses
    torch.cuda.empty_cache()
    began = time.perf_counter()
    results = opgauge.run(opgauge.load_cases(out / "resnet.txt", out / "gpt2.txt"), out=out / "run")
    print(f"judged in {time.perf_counter() - began:.0f} s:", dict(Counter(result.status for result in results)))
    print(f"on {torch.cuda.get_device_name()}, the detour through Python takes {dispatch_cost() * 1e6:.1f} us a call")

    ways = {
        "eager": nullcontext,
        "eager again": nullcontext,
        "library": opgauge.enable,
        "winners": lambda: opgauge.enable(run=out / "run"),
    }
    for make in (resnet, gpt2):
        eager = None
        for name, way in ways.items():
            with way() as session:
                losses, step_ms = train(make, steps)
            eager = eager or losses
            gap = max(abs(own - stock) / stock for own, stock in zip(losses, eager, strict=True))
            routes = session.routes if session else []
            used = sum(route.calls for route in routes if route.kernel != "aten") / steps
            print(
                f"{make.__name__} {name}: {step_ms:.2f} ms a step; loss {losses[0]:.4f} to {losses[-1]:.4f}, "
                f"at most {gap:.2%} from eager's; {used:.0f} calls a step to kernels",
                sorted({route.op.split(".")[1] for route in routes if route.kernel != "aten"}),
                flush=True,
            )


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]) if len(sys.argv) > 2 else 100)
