"""The WebGPU stopwatch, which uses timestamp queries and keeps the GPU at its working clock."""

import time
from collections.abc import Callable

import wgpu

from opgauge import wgsl
from opgauge.records.errors import Unjudgeable
from opgauge.runtimes.runtime import Reading, Stopwatch, Work
from opgauge.runtimes.webgpu.adapter import Adapter
from opgauge.runtimes.webgpu.program import Program

# NVIDIA's driver needs about 0.4 s of load to raise an idle GPU's clock.
WAKING_S = 0.8
# The GPU is at its working clock if the spin takes at most this many times its best time.
AWAKE_WITHIN = 1.1
# A driver may leave a timestamp at zero or out of order, now and then or always.
MOST_TRIES = 3

_SPIN = """
@group(0) @binding(0) var<storage, read_write> sink: array<u32>;
@compute @workgroup_size(64)
fn main(@builtin(local_invocation_index) thread: u32) {
    var x = thread;
    for (var i = 0u; i < 20000u; i++) { x = x * x + 1013904223u; }
    sink[thread] = x;
}
"""


def plan_spin() -> None:
    """Plans a short chain of dependent multiplications, whose time shows the GPU's clock speed."""
    wgsl.dispatch(_SPIN, {"sink": wgsl.empty([64], "uint32")}, workgroups=1)


class Timestamps(Stopwatch):
    """A stopwatch that runs from the start of a program's first dispatch to the end of its last, on the device.

    Short shaders let a GPU drop to its idle clock, a sixth of the working one on an H200. So each sample
    waits, under load, until `spin` runs as fast as it ever has.
    """

    def __init__(self, adapter: Adapter, spin: Program | None) -> None:
        self._device, self._tick_s, self._name = adapter.device, adapter.tick_s, adapter.info["device"]
        self._queries = self._device.create_query_set(type="timestamp", count=2)
        usage = wgpu.BufferUsage.QUERY_RESOLVE | wgpu.BufferUsage.COPY_SRC
        self._ticks = self._device.create_buffer(size=16, usage=usage)
        self._spin = spin
        self._awake_spin_s = 0.0

    def time(self, prepare: Callable[[], Work]) -> Reading:
        program = prepare()
        assert isinstance(program, Program)
        if self._spin is not None:
            self._wake(self._spin)
        # A timed program has run twice, so outputs come from one that is planned anew. It cannot tell them apart.
        return Reading(self._measure(program), lambda: prepare()())

    def _wake(self, spin: Program) -> None:
        deadline = time.monotonic() + WAKING_S
        while (spin_s := self._measure(spin)) > AWAKE_WITHIN * self._awake_spin_s:
            if time.monotonic() > deadline:
                # The first time, or the GPU has slowed for good: this is its working clock now.
                self._awake_spin_s = spin_s
                break
        self._awake_spin_s = min(self._awake_spin_s, spin_s)

    def _measure(self, program: Program) -> float:
        for _ in range(MOST_TRIES):
            start, end = self._read_ticks(program)
            if 0 < start <= end:
                return max(end - start, 1) * self._tick_s
            if program.is_empty:
                # A driver need not stamp a pass that has no work.
                return self._tick_s
        raise Unjudgeable(
            f"{self._name} gave the timestamps {start} and {end}, which are no measurement; --no-timing needs none"
        )

    def _read_ticks(self, program: Program) -> tuple[int, int]:
        encoder = self._device.create_command_encoder()
        # An untimed run comes first in the same submission, so every side starts from the same warm state.
        program.encode(encoder)
        indices = {"beginning_of_pass_write_index": 0, "end_of_pass_write_index": 1}
        program.encode(encoder, {"query_set": self._queries, **indices})
        encoder.resolve_query_set(self._queries, 0, 2, self._ticks, 0)
        self._device.queue.submit([encoder.finish()])
        start, end = self._device.queue.read_buffer(self._ticks).cast("Q")
        return start, end
