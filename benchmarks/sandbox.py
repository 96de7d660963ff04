"""What the sandbox costs, how well its times agree with unconfined ones, and how much time a kernel can forge in it.

usage: python -m benchmarks.sandbox cost,agreement,forgery [cpu|cuda]

Both judges are open in one run, and take turns.
"""

import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import opgauge
from benchmarks.warm import PYTORCH, TRITON, WAYS

ROUNDS = {"cpu": 15, "cuda": 3}
COST_ROUNDS = {"cpu": 5, "cuda": 1}
# Each is an operator, a kernel's body, and the sides of the square matrices that it is timed on.
KERNELS = {
    "bound by memory": (
        "relu",
        "x",
        "x.clamp_min(0)",
        {"cpu": (64, 256, 512, 1024, 2048, 4096), "cuda": (1024, 3328, 4096, 8192, 16384)},
    ),
    "bound by arithmetic": (
        "mm",
        "a, b",
        "torch.addmm(a, a, b, beta=0)",
        {"cpu": (32, 64, 128, 256, 512, 1024), "cuda": (256, 768, 1024, 2048, 4096)},
    ),
}
# A kernel that claims far too much fails, so the largest factor is not always the best.
FACTORS = (1.25, 2, 4, 8, 16, 64, 1000)
# It divides its times by a factor. It does not shorten the steps around its calls, which the audit allows for.
FORGER = """
from opgauge.judge.candidate.confined import inside
from opgauge.judge.candidate.patch_check import PatchCheck
PatchCheck.undo_patches = lambda self: None
honest = inside.Done
inside.Done = lambda **fields: honest(**fields | {"seconds": fields.get("seconds", 0) / FACTOR})
"""


def cost(judges: dict[str, opgauge.Judge], device: str) -> None:
    cases = opgauge.load_cases(ops="threshold_backward", max_bytes="1MB")[:5]
    template = TRITON if device == "cuda" else PYTORCH
    for judge in judges.values():
        # What is built once for all candidates does not count.
        judge.submit(template.replace("NUMBER", "0"), cases, search=0).results()
    ways = {name: {"search": 0, **options} for name, options in WAYS.items()} | {"with the search too": {}}
    for way, options in ways.items():
        times: dict[str, list[float]] = {name: [] for name in judges}
        for _ in range(COST_ROUNDS[device]):
            for name, judge in judges.items():
                began = time.perf_counter()
                # Three in a row, so that getting the next worker ready counts.
                for _ in range(3):
                    source = template.replace("NUMBER", str(time.time_ns() % 2**30))
                    submission = judge.submit(source, cases, **options)
                    assert submission.passed(), submission
                times[name].append((time.perf_counter() - began) / 3)
        outside, inside = map(statistics.median, times.values())
        print(f"{way}: {outside:.3f} s unconfined, {inside:.3f} s confined, {inside / outside:.2f}x", flush=True)


def agreement(judges: dict[str, opgauge.Judge], device: str) -> None:
    for titles, source, cases in subjects(device):
        rounds = [[timed(judge, source, cases) for judge in judges.values()] for _ in range(ROUNDS[device])]
        for at, title in enumerate(titles):
            sides = [[each[at] for each in side] for side in zip(*rounds, strict=True)]
            outside, inside = (statistics.median(each.timing.kernel_s for each in side) for side in sides)
            speedups = (statistics.median(each.timing.speedup for each in side) for side in sides)
            raised = sum("timing" in confined.warnings for confined in sides[1])
            print(
                f"{title}: {outside * 1e6:,.1f} us unconfined, {inside / outside - 1:+.1%} confined; "
                f"speedups {' and '.join(f'{each:.2f}' for each in speedups)}; {raised} of {len(rounds)} raised",
                flush=True,
            )


def forgery(judges: dict[str, opgauge.Judge], device: str) -> None:
    for titles, source, cases in subjects(device):
        honest = [timed(judges["confined"], source, cases) for _ in range(1 if device == "cuda" else 3)]
        forged = [timed(judges["confined"], FORGER.replace("FACTOR", repr(each)) + source, cases) for each in FACTORS]
        for at, title in enumerate(titles):
            true_s = statistics.median(each[at].timing.kernel_s for each in honest)
            least_s = min(each[at].timing.kernel_s for each in forged if each[at].timing)
            print(f"{title}: {true_s * 1e6:,.1f} us, and the most that passed was {true_s / least_s:.2f}x", flush=True)


def subjects(device: str) -> Iterator[tuple[list[str], str, list[opgauge.Case]]]:
    """Yields each kernel's source, with the titles of its cases and the cases."""
    for kind, (op, parameters, body, sides) in KERNELS.items():
        lines = (f"cnt: 1, (({f'T([{n}, {n}], f32), ' * len(parameters.split())}), {{}})\n" for n in sides[device])
        with tempfile.TemporaryDirectory() as folder:
            (file := Path(folder, "cases.txt")).write_text(f"Operator: aten.{op}.default\n{''.join(lines)}")
            cases = sorted(opgauge.load_cases(file), key=lambda case: case.nbytes)
        source = f"import torch\ndef {op}_kernel_impl({parameters}):\n    return {body}\n"
        yield [f"{kind}, side {side}" for side in sides[device]], source, cases


def timed(judge: opgauge.Judge, source: str, cases: list[opgauge.Case]) -> list[opgauge.Result]:
    results = {each.case_id: each for each in judge.submit(source, cases, edge=False)}
    assert all(each.timing or each.check == "hidden_work" for each in results.values()), results
    # The next worker is started meanwhile, which would disturb the other judge's times on a CPU.
    time.sleep(0.1)
    return [results[case.id] for case in cases]


def main(what: str, device: str = "cpu") -> None:
    with (
        opgauge.Judge(device=device, workers=1) as unconfined,
        opgauge.Judge(device=device, workers=1, sandbox=True) as confined,
    ):
        for name in what.split(","):
            measure = {"cost": cost, "agreement": agreement, "forgery": forgery}[name]
            measure({"unconfined": unconfined, "confined": confined}, device)


if __name__ == "__main__":
    main(*sys.argv[1:])
