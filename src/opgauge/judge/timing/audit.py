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

from opgauge.judge.candidate.interface import Witnessed
from opgauge.judge.inputs.inputs import Call, Inputs
from opgauge.judge.timing.calls import CheckedCalls

# A batch is meant to last this long, unless it would then have more calls or bytes than these.
BATCH_S = 0.01
MOST_CALLS = 8
MOST_BYTES = 2**24
# The first batch that agrees with the kernel's own time ends the audit. Noise only ever lengthens one, so a busy
# machine gets more tries, for as long as they are quick.
LEAST_BATCHES = 6
RETRYING_S = 1.0
# What a batch may cost besides its calls, and what each of their tensors may cost to describe.
WAKING_S = 1e-3
DESCRIBING_S = 25e-6
# A call in a batch may be slower than a sample by this share, and by the time to move its bytes from main memory.
NOISE = 0.1
MEMORY_BYTES_PER_S = 8e9
# A sample finds no more than this in the caches either.
CACHED_BYTES = 2**25
# On a GPU, inputs and outputs also cross the bus inside the span.
BUS_BYTES_PER_S = 1e9
BUS_S = 200e-6
# A kernel may write its outputs this many times as quickly as the judge can, and may start this much sooner.
WRITING_GAIN = 1.5
LAUNCHING_S = 20e-6


def least_writing_time(writing_s: float) -> float:
    """A second bound, from the judge's own time to write the outputs. It is the tighter for a call bound by memory."""
    return (writing_s - LAUNCHING_S) / WRITING_GAIN


def least_time(
    claimed_s: float,
    nbytes: int,
    inputs: Inputs,
    witness: Callable[[list[Call]], Witnessed],
    checked: CheckedCalls,
    heartbeat: Callable[[], None],
) -> float:
    """The least time that a call can have taken. `nbytes` is the size of its inputs and outputs."""
    count = max(min(math.ceil(BATCH_S / claimed_s), MOST_CALLS, MOST_BYTES // max(nbytes, 1)), 1)
    tensors, least_s = len(inputs.originals) + checked.output_count, math.inf
    deadline = time.monotonic() + RETRYING_S
    for batch in itertools.count(1):
        heartbeat()
        drawn = [inputs.redrawn(secrets.randbits(62)) for _ in range(count)]
        calls = [each.guarded_copy() for each in drawn]
        seconds, outputs = witness(calls)
        for each in zip(drawn, calls, outputs, strict=True):
            checked.check_apart(*each)
        is_on_gpu = any(each.is_cuda for each in calls[0].tensors)
        moving_s = BUS_S + nbytes / BUS_BYTES_PER_S if is_on_gpu else min(nbytes, CACHED_BYTES) / MEMORY_BYTES_PER_S
        least_s = min(least_s, ((seconds - WAKING_S) / count - tensors * DESCRIBING_S - moving_s) / (1 + NOISE))
        if least_s <= claimed_s or checked.has_failed or (batch >= LEAST_BATCHES and time.monotonic() > deadline):
            break
    return least_s
