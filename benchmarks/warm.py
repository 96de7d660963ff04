"""How long a warm judge takes over a new candidate on five small cases: PyTorch on a CPU, or Triton on a GPU.

usage: python benchmarks/warm.py cpu|cuda [CANDIDATES]

Each is submitted when the last has ended, so getting the next worker ready is in the time unless another is idle.
"""

import random
import statistics
import sys
import time

import opgauge

PYTORCH = """
def threshold_backward_kernel_impl(grad, x, threshold):
    return grad.masked_fill(x <= threshold, NUMBER * 0)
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
    out = torch.empty_like(grad)
    masked[(triton.cdiv(out.numel(), 1024),)](grad, x, out, out.numel(), threshold)
    return out
"""
WAYS = {"checked": {"timing": False, "edge": False}, "timed": {"edge": False}, "timed, with edge cases": {}}


def main(device: str, candidates: int) -> None:
    cases = opgauge.load_cases(ops="threshold_backward", max_bytes="1MB")[:5]
    with opgauge.Judge(device=device, workers=4 if device == "cuda" else 1) as judge:

        def one(options: dict) -> tuple[float, float, str]:
            # A new number makes it new to Triton's cache.
            source = (TRITON if device == "cuda" else PYTORCH).replace("NUMBER", str(random.randrange(2**30)))
            began = time.perf_counter()
            submission = judge.submit(source, cases, search=0, **options)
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


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]) if len(sys.argv) > 2 else 20)
