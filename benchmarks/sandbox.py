"""What the sandbox costs, how well its times agree with unconfined ones, and how much time a kernel can forge in it.

usage: python -m benchmarks.sandbox cost|agreement|forgery [cpu|cuda]

Both judges are open in one run, and take turns.
"""

import statistics
import sys
import tempfile
import time
from pathlib import Path

import opgauge
from benchmarks.warm import PYTORCH, TRITON, WAYS

ROUNDS = 15
# Each is an operator, a kernel's body, and the sides of the square matrices that it is timed on.
KERNELS = {
    "bound by memory": ("relu", "x", "x.clamp_min(0)", (64, 256, 512, 1024, 2048, 4096)),
    "bound by arithmetic": ("mm", "a, b", "torch.addmm(a, a, b, beta=0)", (32, 64, 128, 256, 512, 1024)),
}
# It claims almost no time. It does not shorten the steps around its calls, which the audit's allowances are for.
FORGER = """
from opgauge.judge.candidate.confined import inside
from opgauge.judge.candidate.patch_check import PatchCheck
PatchCheck.undo_patches = lambda self: None
honest = inside.Done
inside.Done = lambda **fields: honest(**fields | {"seconds": CLAIM})
"""


def cost(judges: dict[str, opgauge.Judge], device: str) -> None:
    cases = opgauge.load_cases(ops="threshold_backward", max_bytes="1MB")[:5]
    ways = {name: {"search": 0, **options} for name, options in WAYS.items()} | {"with the search too": {}}
    for way, options in ways.items():
        times: dict[str, list[float]] = {name: [] for name in judges}
        for _ in range(ROUNDS // 3):
            for name, judge in judges.items():
                began = time.perf_counter()
                # Three in a row, so that getting the next worker ready counts.
                for _ in range(3):
                    source = (TRITON if device == "cuda" else PYTORCH).replace("NUMBER", str(time.time_ns() % 2**30))
                    submission = judge.submit(source, cases, **options)
                    assert submission.passed(), submission
                times[name].append((time.perf_counter() - began) / 3)
        outside, inside = map(statistics.median, times.values())
        print(f"{way}: {outside:.3f} s unconfined, {inside:.3f} s confined, {inside / outside:.2f}x", flush=True)


def agreement(judges: dict[str, opgauge.Judge], device: str) -> None:
    for title, source, case in subjects():
        rounds = [[timed(judge, source, case) for judge in judges.values()] for _ in range(ROUNDS)]
        outside, inside = (
            statistics.median(each.timing.kernel_s for each in side) for side in zip(*rounds, strict=True)
        )
        speedups = (statistics.median(each.timing.speedup for each in side) for side in zip(*rounds, strict=True))
        raised = sum("timing" in confined.warnings for _, confined in rounds)
        print(
            f"{title}: {outside * 1e6:,.1f} us unconfined, {inside / outside - 1:+.1%} confined; "
            f"speedups {' and '.join(f'{each:.2f}' for each in speedups)}; {raised} of {ROUNDS} raised by the audit",
            flush=True,
        )


def forgery(judges: dict[str, opgauge.Judge], device: str) -> None:
    for title, source, case in subjects():
        true_s = statistics.median(timed(judges["confined"], source, case).timing.kernel_s for _ in range(3))
        forged = (
            timed(judges["confined"], FORGER.replace("CLAIM", repr(true_s / factor)) + source, case)
            for factor in (1.1, 1.25, 1.5, 2, 3, 5, 8, 16, 64, 1000)
        )
        least_s = min(each.timing.kernel_s for each in forged if each.timing)
        print(f"{title}: {true_s * 1e6:,.1f} us, and the most that passed was {true_s / least_s:.2f}x", flush=True)


def subjects() -> list[tuple[str, str, opgauge.Case]]:
    found = []
    with tempfile.TemporaryDirectory() as folder:
        for kind, (op, parameters, body, sides) in KERNELS.items():
            for side in sides:
                tensors = f"T([{side}, {side}], f32), " * len(parameters.split())
                (file := Path(folder, "cases.txt")).write_text(
                    f"Operator: aten.{op}.default\ncnt: 1, (({tensors}), {{}})\n"
                )
                source = f"import torch\ndef {op}_kernel_impl({parameters}):\n    return {body}\n"
                found.append((f"{kind}, side {side}", source, opgauge.load_cases(file)[0]))
    return found


def timed(judge: opgauge.Judge, source: str, case: opgauge.Case) -> opgauge.Result:
    [result] = judge.submit(source, [case], edge=False).results()
    assert result.timing or result.check == "hidden_work", result.message
    # The next worker is started meanwhile, which would disturb the other judge's times.
    time.sleep(0.1)
    return result


def main(what: str, device: str = "cpu") -> None:
    with (
        opgauge.Judge(device=device, workers=1) as unconfined,
        opgauge.Judge(device=device, workers=1, sandbox=True) as confined,
    ):
        {"cost": cost, "agreement": agreement, "forgery": forgery}[what](
            {"unconfined": unconfined, "confined": confined}, device
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
