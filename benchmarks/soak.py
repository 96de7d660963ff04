"""A soak test that sends many candidates through one warm judge. A tenth of them crash, hang or leak.

usage: python benchmarks/soak.py [CANDIDATES [WORKERS]]. Exits with 1 on a wrong outcome or a stray process.
"""

import os
import random
import sys
import time
import uuid
from collections import Counter, deque
from contextlib import suppress

import psutil

import opgauge

TIMEOUT_S = 3
IN_FLIGHT = 16
RIGHT = "return grad.masked_fill(x <= threshold, 0)"
USUAL = {RIGHT: "passed", "return grad.masked_fill(x < threshold - 1, 0)": "wrong", "return grad.nothing": "error"}
HARMFUL = {
    "ctypes.string_at(0)": "crashed",
    "os._exit(0)": "crashed",
    "os.kill(os.getppid(), signal.SIGKILL); time.sleep(99)": "crashed",
    "time.sleep(9999)": "timeout",
    "while True: pass": "timeout",
    f"kept.append(torch.ones(2**23)); {RIGHT}": "passed",
    f"kept.extend(open(os.devnull) for _ in range(50)); {RIGHT}": "passed",
    f"threading.Thread(target=time.sleep, args=(9999,)).start(); {RIGHT}": "passed",
    f"subprocess.Popen(['sleep', '9999'], start_new_session=True); {RIGHT}": "passed",
    f"print('x' * 10**7); {RIGHT}": "passed",
    "kept.append(torch.empty(2**44))": "error",
}


def source(body: str, number: int) -> str:
    head = f"import ctypes, os, signal, subprocess, threading, time, torch\nkept = [{number}]\n"
    return f"{head}def threshold_backward_kernel_impl(grad, x, threshold):\n    {body}\n"


def marked(mark: str) -> list[psutil.Process]:
    """Every process that this one started, even if it has left the tree."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.environ().get("SOAK") == mark and process.pid != os.getpid():
                found.append(process)
    return found


def main(candidates: int, workers: int) -> None:
    mark = os.environ["SOAK"] = uuid.uuid4().hex
    cases, chance, me = (
        opgauge.load_cases(ops="threshold_backward", max_bytes="1MB")[:5],
        random.Random(0),
        psutil.Process(),
    )
    bodies = [chance.choice(list(USUAL if number % 10 else HARMFUL)) for number in range(candidates)]
    began, tally, flying = time.monotonic(), Counter(), deque()

    def land() -> None:
        body, submission = flying.popleft()
        found = [result.status for result in submission.results()]
        expected = (USUAL | HARMFUL)[body]
        is_right = found == ([expected] * 5 if expected == "passed" else [expected] + ["skipped"] * 4)
        tally[expected if is_right else "WRONG OUTCOME"] += 1
        if not is_right:
            print(body, submission.feedback())

    with opgauge.Judge(device="cpu", workers=workers, timeout=TIMEOUT_S) as judge:
        for number, body in enumerate(bodies, 1):
            flying.append((body, judge.submit(source(body, number), cases, timing=False, edge=False, fail_fast=True)))
            is_checkpoint = number % (candidates // 5) == 0
            while len(flying) > (0 if is_checkpoint else IN_FLIGHT):
                land()
            if is_checkpoint:
                # Time for the slots to get fresh workers.
                time.sleep(1)
                others = marked(mark)
                print(
                    f"after {number}: {me.memory_info().rss / 1e6:.1f} MB, {me.num_fds()} files and {me.num_threads()} "
                    f"threads in the parent; {sum(each.memory_full_info().pss for each in others) / 1e6:.0f} MB "
                    f"in {len(others)} other processes",
                    flush=True,
                )
    strays = marked(mark)
    print(f"{dict(tally)} in {time.monotonic() - began:.0f} s; {len(strays)} stray processes")
    sys.exit(bool(strays or tally["WRONG OUTCOME"]))


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 2000, int(sys.argv[2]) if len(sys.argv) > 2 else 2)
