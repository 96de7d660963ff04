"""A soak test of `opgauge serve`: 32 clients send it candidates on loopback, of which a tenth crash or hang.

usage: python benchmarks/service_soak.py [CANDIDATES [DEVICE]]

Half of the clients wait for their answers, and half poll. Every third candidate is timed. It exits with 1 on a wrong
answer, on memory that grows, or on a process that outlasts SIGTERM.
"""

import json
import os
import random
import re
import secrets
import statistics
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from http.client import HTTPConnection
from typing import Any

import psutil

CLIENTS = 32
TIMEOUT_S = 5
# Memory is read after each round, when the service is idle. The first round is its warm-up.
ROUNDS = 5
MOST_GROWTH = 1.1
# Each kernel's body, with the status and the words that its first result must have.
USUAL = {
    "return x.clamp_min(0)": ("passed", ""),
    "return torch.where(x > 0, x, 0)": ("passed", ""),
    "return x.abs()": ("wrong", ""),
    "raise KeyError(NUMBER)": ("error", "KeyError: NUMBER "),
}
HARMFUL = {
    "ctypes.string_at(0)": ("crashed", "SIGSEGV"),
    "os._exit(3)": ("crashed", "status 3"),
    "time.sleep(9999)": ("timeout", ""),
    "while True: pass": ("timeout", ""),
}


class Client:
    """One connection to the service."""

    def __init__(self, port: int, token: str, *, polls: bool) -> None:
        self._connection = HTTPConnection("127.0.0.1", port, timeout=600)
        self._headers, self._polls = {"Authorization": f"Bearer {token}"}, polls

    def judge(self, request: dict[str, Any]) -> Any:
        if not self._polls:
            return self._call("POST", "/v1/judge", json.dumps(request))
        path = f"/v1/submissions/{self._call('POST', '/v1/submissions', json.dumps(request))['id']}"
        while "jobs" in (answer := self._call("GET", f"{path}?wait=2")):
            pass
        self._call("DELETE", path)
        return answer

    def close(self) -> None:
        self._connection.close()

    def _call(self, method: str, path: str, body: str | None = None) -> Any:
        self._connection.request(method, path, body, self._headers)
        return json.loads(self._connection.getresponse().read() or "{}")


def outcome(client: Client, number: int, body: str) -> str:
    """The status that the candidate rightly got, or WRONG ANSWER. Its case has a size that no other's has."""
    source = f"import ctypes, os, time, torch\ndef relu_kernel_impl(x):\n    {body}\n".replace("NUMBER", str(number))
    args, is_timed = f"((T([{number + 100}], f32),), {{}})", number % 3 == 0
    cases = [{"op": "aten.relu.default", "args": args}]
    answer = client.judge({"kernel": source, "cases": cases, "timing": is_timed, "edge": False})
    status, words = (USUAL | HARMFUL)[body]
    is_right = (
        [(row["args"], row["status"]) for row in answer.get("results", [])] == [(args, status)]
        and words.replace("NUMBER", str(number)) in answer["results"][0]["message"]
        and answer["passed"] == (status == "passed")
        and (answer["speedup"] is not None) == (is_timed and status == "passed")
    )
    if not is_right:
        print(f"candidate {number}, `{body}`: {answer.get('feedback', answer)}", flush=True)
    return status if is_right else "WRONG ANSWER"


def others_bytes(processes: list[psutil.Process]) -> int:
    """The sum of their resident sizes, in which a page that they share counts for each."""
    total = 0
    for each in processes:
        with suppress(psutil.NoSuchProcess):
            total += each.memory_info().rss
    return total


def soak(server: psutil.Process, port: int, token: str, candidates: int) -> bool:
    chance, tally, waits, memory = random.Random(0), Counter(), [], []
    work = [(number, chance.choice(list(USUAL if number % 10 else HARMFUL))) for number in range(candidates)]

    def send(position: int, queue: Any) -> list[str]:
        outcomes = []
        with closing(Client(port, token, polls=position % 2 == 1)) as client:
            for number, body in queue:
                sent = time.monotonic()
                outcomes.append(outcome(client, number, body))
                waits.append(time.monotonic() - sent)
        return outcomes

    began = time.monotonic()
    for at in range(ROUNDS):
        queue = iter(work[at * candidates // ROUNDS : (at + 1) * candidates // ROUNDS])
        with ThreadPoolExecutor(CLIENTS) as clients:
            tally.update(each for own in clients.map(send, range(CLIENTS), [queue] * CLIENTS) for each in own)
        # Time for the slots to get fresh workers.
        time.sleep(3)
        others = server.children(recursive=True)
        memory.append((server.memory_info().rss, others_bytes(others)))
        print(
            f"after {tally.total()}: {memory[-1][0] / 1e6:.1f} MB, {server.num_fds()} files and {server.num_threads()} "
            f"threads in the server; {memory[-1][1] / 1e6:.0f} MB in {len(others)} other processes",
            flush=True,
        )
    print(f"{dict(tally)} in {time.monotonic() - began:.0f} s; the median wait was {statistics.median(waits):.1f} s")
    is_flat = all(last <= first * MOST_GROWTH for first, last in zip(memory[0], memory[-1], strict=True))
    return is_flat and not tally["WRONG ANSWER"]


def main(candidates: int, device: str) -> None:
    token = secrets.token_hex(16)
    command = [sys.executable, "-m", "opgauge", "serve", "--port=0", f"--device={device}", f"--timeout={TIMEOUT_S}"]
    with psutil.Popen(command, env=os.environ | {"OPGAUGE_TOKEN": token}, stdout=subprocess.PIPE, text=True) as server:
        if not (address := re.search(r"127\.0\.0\.1:(\d+)", server.stdout.readline())):
            sys.exit("the service did not start")
        try:
            is_sound = soak(server, int(address[1]), token, candidates)
            started = server.children(recursive=True)
        finally:
            server.terminate()
        status = server.wait(60)
    strays = [each for each in started if each.is_running() and each.status() != psutil.STATUS_ZOMBIE]
    print(f"after SIGTERM: exit status {status}, and {len(strays)} stray processes")
    sys.exit(bool(strays or status or not is_sound))


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 2000, sys.argv[2] if len(sys.argv) > 2 else "cpu")
