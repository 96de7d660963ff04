"""Compiles Triton kernels for an H100 on a machine with no GPU, and reads what the compiler made of them.

Call a library kernel on meta tensors inside `compiled_for_h100`. It plans as it would on the card, and each launch is
compiled instead of run:

    with compiled_for_h100() as launches:
        native_layer_norm_kernel_impl(meta(4096, 1024), [1024], meta(1024), meta(1024), 1e-5)
    assert [(each.spilled_bytes, max(each.loads)) for each in launches] == [(0, 16)]

This cannot work in a process that has set TRITON_INTERPRET. To use another release of Triton, put it on PYTHONPATH.
"""

import re
import subprocess
import sys
import tempfile
from collections import Counter
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.driver import driver
from triton.runtime.jit import JITFunction

H100 = GPUTarget("cuda", 90, 32)
CACHE_BYTES = 50 * 2**20
# The limits of one multiprocessor. The driver keeps 1 KiB of shared memory for each block.
REGISTERS, WARPS, BLOCKS, SHARED_BYTES, RESERVED_SHARED_BYTES = 65536, 64, 32, 228 * 1024, 1024


def meta(*shape, dtype=torch.bfloat16, grad=False, memory_format=torch.contiguous_format):
    return torch.empty(shape, dtype=dtype, device="meta", memory_format=memory_format).requires_grad_(grad)


@dataclass
class CompiledLaunch:
    """One launch, with Triton's compiled kernel. `kernel.asm` has its `ttgir` and its `ptx`."""

    kernel: object
    grid: tuple

    @property
    def name(self):
        return self.kernel.name

    @property
    def warps(self):
        return self.kernel.metadata.num_warps

    @property
    def shared_bytes(self):
        return self.kernel.metadata.shared

    @property
    def registers(self):
        return self._resources["REG"]

    @property
    def spilled_bytes(self):
        """The stack of each thread, which is where registers spill to."""
        return self._resources["STACK"]

    @property
    def resident_blocks(self):
        """How many blocks fit on one multiprocessor. With 0, the kernel cannot be launched."""
        by_registers = REGISTERS // 4 // (-(-self.registers // 8) * 8 * 32) * 4 // self.warps
        return min(
            by_registers, WARPS // self.warps, SHARED_BYTES // (self.shared_bytes + RESERVED_SHARED_BYTES), BLOCKS
        )

    @cached_property
    def sass(self):
        return self._dump("-sass")

    @cached_property
    def instructions(self):
        """Counts the machine instructions by their full names, such as `LDG.E.128`."""
        return Counter(re.findall(r"^\s+/\*[0-9a-f]+\*/\s+(?:@\S+\s+)?([A-Z][\w.]*)", self.sass, re.MULTILINE))

    @property
    def loads(self):
        """Counts the instructions that load from global memory, by the bytes that each thread gets."""
        return self._by_width("LDG", "LDGSTS")

    @property
    def stores(self):
        return self._by_width("STG")

    def __str__(self):
        return (
            f"{self.name}: grid {self.grid}, {self.warps} warps, {self.registers} registers, {self.spilled_bytes} B "
            f"spilled, {self.shared_bytes} B shared, {self.resident_blocks} resident, {self.instructions.total()} "
            f"instructions, loads {self.loads}, stores {self.stores}"
        )

    def _by_width(self, *opcodes):
        widths = Counter()
        for name, count in self.instructions.items():
            opcode, *suffixes = name.split(".")
            if opcode in opcodes:
                bits = [int(each.lstrip("US")) for each in suffixes if re.fullmatch(r"[US]?\d+", each)]
                widths[bits[0] // 8 if bits else 4] += count
        return dict(sorted(widths.items()))

    @cached_property
    def _resources(self):
        return {name: int(value) for name, value in re.findall(r"\b(REG|STACK):(\d+)", self._dump("-res-usage"))}

    def _dump(self, option):
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            file.write(self.kernel.asm["cubin"])
            file.flush()
            command = [triton.knobs.nvidia.cuobjdump.path, option, file.name]
            return subprocess.run(command, capture_output=True, text=True, check=True).stdout


class _AbsentH100:
    """Answers the questions that Triton asks of a driver before it compiles."""

    def get_current_target(self):
        return H100

    def get_current_device(self):
        # Triton keeps compiled kernels by device, and these must not be taken for a real one's.
        return "absent H100"

    def get_current_stream(self, device):
        return 0


@contextmanager
def compiled_for_h100():
    """Gives a list that gets a `CompiledLaunch` for each launch. Import the library's kernels first."""
    launches, run = [], JITFunction.run

    def compile_only(self, *args, grid, warmup, **options):
        kernel = run(self, *args, grid=grid, warmup=True, **options)
        launches.append(CompiledLaunch(kernel, grid))
        return kernel

    with ExitStack() as patches:
        patches.enter_context(mock.patch.object(driver, "_active", _AbsentH100()))
        patches.enter_context(mock.patch.object(JITFunction, "run", compile_only))
        for module in [module for name, module in sys.modules.items() if name.startswith("opgauge.library.")]:
            for name, answer in (("supports_pdl", True), ("cache_bytes", CACHE_BYTES)):
                if hasattr(module, name):
                    patches.enter_context(mock.patch.object(module, name, lambda _, answer=answer: answer))
        yield launches
