"""How long a warm judge takes over a new candidate on five small cases: PyTorch on a CPU, or Triton on a GPU.

usage: python benchmarks/warm.py cpu|cuda [CANDIDATES [QUEUED [WORKERS]]]

First each of CANDIDATES is submitted when the last has ended, so getting the next worker ready is in the time unless
another is idle. Then QUEUED are submitted at once, and are checked and timed without edge cases.
"""

import random
import statistics
import sys
import time

import opgauge

PYTORCH = """
import torch

def threshold_backward_kernel_impl(grad, x, threshold):
    dtype = torch.result_type(grad, x)
    return grad.to(dtype).masked_fill(x.to(dtype) <= threshold, NUMBER * 0)
"""
TRITON = """
import torch, triton, triton.language as tl

@triton.jit
def masked(grad, x, out, count, threshold):
    at = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    inside = at < count + NUMBER * 0
    tl.store(out + at, tl.where(tl.load(x + at, inside) <= threshold, 0, tl.load(grad + at, inside)), inside)

def threshold_backward_kernel_impl(grad, x, threshold):
    grad, x = (each.contiguous() for each in torch.broadcast_tensors(grad, x))
    out = torch.empty_like(grad, dtype=torch.promote_types(grad.dtype, x.dtype))
    masked[(triton.cdiv(out.numel(), 1024),)](grad, x, out, out.numel(), threshold)
    return out
"""
WAYS = {"checked": {"timing": False, "edge": False}, "timed": {"edge": False}, "timed, with edge cases": {}}


def main(device: str, candidates: int = 20, queued: int = 96, workers: int | None = None) -> None:
    cases = opgauge.load_cases(ops="threshold_backward", max_bytes="1MB")[:5]
    with opgauge.Judge(device=device, workers=workers) as judge:

        def submit(options: dict) -> opgauge.Submission:
            # A new number makes it new to Triton's cache.
            source = (TRITON if device == "cuda" else PYTORCH).replace("NUMBER", str(random.randrange(2**30)))
            return judge.submit(source, cases, search=0, **options)

        def one(options: dict) -> tuple[float, float, str]:
            began = time.perf_counter()
            submission = submit(options)
            assert submission.passed(), submission.feedback()
            results = submission.results()
            compile_s = sum(result.timing.compile_s for result in results if result.timing)
            return time.perf_counter() - began, compile_s, results[0].hardware

        one({})
        for name, options in WAYS.items():
            times, compiles, hardware = zip(*(one(options) for _ in range(candidates)), strict=True)
            print(
                f"{name}, on {hardware[0]}: median {statistics.median(times):.2f} s, longest {max(times):.2f} s; "
                f"importing and compiling for the timed cases {statistics.median(compiles):.2f} s",
                flush=True,
            )
        began = time.perf_counter()
        for done, submission in enumerate([submit(WAYS["timed"]) for _ in range(queued)], 1):
            assert submission.passed() and all(each.timing for each in submission), submission.feedback()
            if not done % 16:
                print(f"{done} after {time.perf_counter() - began:.1f} s", flush=True)
        rate = queued / (time.perf_counter() - began)
        print(
            f"{queued} queued candidates on {len(cases)} cases, with {judge._worker_count} workers: {rate:.1f} a second"
        )


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
