"""The audit bounds a confined kernel's own times by the judge's clock, which the kernel cannot reach.

The judge times a batch of calls from the moment that their inputs can be seen until the kernel has been stopped, and
then checks every output. The inputs come from a secret seed. The span also holds the cost of waking and stopping the
child, and a batch finds colder caches than a single call does, so the bound allows for both.
"""

import itertools
import math
import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass

from opgauge.judge.candidate.interface import Witnessed
from opgauge.judge.inputs.inputs import Call, Inputs
from opgauge.judge.timing.calls import CheckedCalls
from opgauge.judge.timing.roofline import BytesAndFlops, memory_rate
from opgauge.runtimes.runtime import Runtime

# A batch is meant to last this long, unless it would then have more calls or bytes than its terms allow.
BATCH_S = 0.01
# The first batch that agrees with the kernel's own time ends the audit. Noise only ever lengthens one, so a busy
# machine gets more tries, for as long as they are quick.
LEAST_BATCHES = 6
RETRYING_S = 1.0
# What a batch may cost besides its calls, and what each of their tensors may cost to describe.
WAKING_S = 1e-3
DESCRIBING_S = 25e-6
# A call in a batch may be slower than a sample by this share, and by the time to move its bytes from main memory.
NOISE = 0.1
HOST_BYTES_PER_S = 8e9
# A sample finds no more than this in the caches either.
CACHED_BYTES = 2**25
# On a GPU, the gap before a call or before the copy of one of its outputs.
GAP_S = 3e-6
# A batch on a GPU takes up to this many times its own bytes.
COPIES_HELD = 12
# A kernel may write its outputs this many times as quickly as the judge can, and may start this much sooner.
WRITING_GAIN = 1.5
LAUNCHING_S = {"cpu": 20e-6, "cuda": 2e-6}


@dataclass(frozen=True)
class Terms:
    """How many calls a batch may have, and what each of them may cost beyond a sample's time."""

    most_calls: int
    allowed_s: float

    @classmethod
    def of(cls, work: BytesAndFlops, inputs: Inputs, outputs: int, runtime: Runtime, *, waits: bool) -> "Terms":
        """`waits` says that the kernel waits for its device, so that its calls cannot be queued beforehand."""
        cold_bytes, describing_s = min(work.nbytes, CACHED_BYTES), (len(inputs.originals) + outputs) * DESCRIBING_S
        if not runtime.launches:
            return cls(min(8, 2**24 // max(work.nbytes, 1)), describing_s + cold_bytes / HOST_BYTES_PER_S)
        # The inputs are copied in and out, and the outputs to the arena and out. Each copy reads and writes.
        nbytes = sum(each.storage.nbytes for each in inputs.originals) + work.written_bytes
        copying_s = (4 * nbytes + cold_bytes) / memory_rate(runtime) + (1 + outputs) * GAP_S
        most_bytes = min(2**31, runtime.free_bytes() // COPIES_HELD)
        return cls(min(32, most_bytes // max(nbytes, 1)), copying_s + describing_s * waits)


def least_writing_time(writing_s: float, runtime: Runtime) -> float:
    """A second bound, from the judge's own time to write the outputs. It is the tighter for a call bound by memory."""
    return (writing_s - LAUNCHING_S[runtime.name]) / WRITING_GAIN


def least_time(
    claimed_s: float,
    terms: Terms,
    inputs: Inputs,
    witness: Callable[[list[Call]], Witnessed],
    checked: CheckedCalls,
    heartbeat: Callable[[], None],
) -> float:
    """The least time that a call can have taken."""
    count, least_s = max(min(math.ceil(BATCH_S / claimed_s), terms.most_calls), 1), math.inf
    deadline = time.monotonic() + RETRYING_S
    for batch in itertools.count(1):
        heartbeat()
        drawn = [inputs.redrawn(secrets.randbits(62)) for _ in range(count)]
        calls = [each.guarded_copy() for each in drawn]
        seconds, outputs = witness(calls)
        for each in zip(drawn, calls, outputs, strict=True):
            checked.check_apart(*each)
        least_s = min(least_s, ((seconds - WAKING_S) / count - terms.allowed_s) / (1 + NOISE))
        if least_s <= claimed_s or checked.has_failed or (batch >= LEAST_BATCHES and time.monotonic() > deadline):
            break
    return least_s
