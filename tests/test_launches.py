"""How the library launches its kernels: the short way past Triton's binder, assertions, and workspaces in graphs."""

import subprocess
import sys
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
import triton
import triton.language as tl
from ahead_of_time import H100, compiled_for_h100, meta
from fused_checks import kernel_of
from triton.compiler import CompiledKernel
from triton.runtime.driver import driver

from opgauge.library._common import lookback
from opgauge.library._common.launch import Launch

STREAM, FUNCTION = 77, 1234


@triton.jit(do_not_specialize=["value"])
def _fill(out, value, COUNT: tl.constexpr):
    tl.store(out + tl.arange(0, COUNT), value)


@pytest.fixture
def launched(monkeypatch):
    """Stands in for CUDA. It gives the arguments of each call that reaches the driver's launcher."""
    calls = []

    def load(kernel):
        kernel.function, kernel._run = FUNCTION, lambda *arguments: calls.append(arguments)

    answers = {
        "get_current_target": lambda: H100,
        "get_current_device": lambda: 0,
        "get_current_stream": lambda _: STREAM,
    }
    monkeypatch.setattr(driver, "_active", SimpleNamespace(**answers))
    monkeypatch.setattr(CompiledKernel, "_init_handles", load)
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    monkeypatch.setattr(torch.Tensor, "get_device", lambda _: 0)
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    monkeypatch.setattr(torch._C, "_cuda_getDevice", lambda: 0, raising=False)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda _: STREAM, raising=False)
    yield calls
    _fill.device_caches.clear()


def test_a_repeated_launch_passes_what_triton_does_unless_a_profiler_listens(launched):
    out, launch = torch.empty(32), Launch(_fill, 3, 32)
    launch(out, 1.0)
    launch(out, 2.0)
    tritons, own = launched
    assert tritons[:5] == (3, 1, 1, STREAM, FUNCTION) and tritons[9] is out and len(tritons) == len(own)
    assert own == (*tritons[:6], None, None, None, out.data_ptr(), 2.0, 32)

    hooks = triton.knobs.runtime.launch_enter_hook
    hooks.add(print)
    try:
        launch(out, 3.0)
    finally:
        hooks.remove(print)
    assert launched[2][7] is hooks


def test_registers_are_not_limited_on_rocm(monkeypatch):
    assert "maxnreg" in Launch(_fill, 1, 32, registers=64)._options
    monkeypatch.setattr(torch.version, "hip", "7.0")
    assert "maxnreg" not in Launch(_fill, 1, 32, registers=64)._options


def test_embeddings_one_assertion_is_compiled_in():
    embedding = kernel_of("embedding")
    with compiled_for_h100() as launches:
        embedding(meta(50, 64), meta(7, dtype=torch.int64))
    (launch,) = launches
    assert launch.kernel.asm["ttir"].count("tt.assert") == 1 and "__assertfail" in launch.kernel.asm["ptx"]


def test_only_the_default_stream_keeps_its_workspace(monkeypatch):
    device, zeros, streams = torch.device("cuda", 0), torch.zeros, iter([0, 0, STREAM, STREAM])
    monkeypatch.setattr(lookback, "_workspaces", {})
    monkeypatch.setattr(torch, "zeros", lambda words, dtype, device: zeros(words, dtype=dtype))
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda _: next(streams), raising=False)
    words, epochs = zip(*(lookback.claim_workspace(8, device) for _ in range(4)), strict=True)
    assert epochs == (1, 2, 1, 1) and words[0] is words[1] and len(set(map(id, words))) == 3
    assert len(lookback._workspaces) == 1


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "index"), [("embedding", 5), ("embedding", -1), ("cross_entropy", 8)])
def test_an_index_out_of_range_is_an_error(name, index):
    """A failed assertion ends a process's use of the device, so each gets its own."""
    script = f"""
import torch
from opgauge.library.{name}.{name}_implementation_triton import {name}_kernel_impl as kernel
for last in (4, {index}):
    kernel(torch.ones(5, 8, device="cuda"), torch.tensor([0, 1, 2, 3, last], device="cuda"))
    print("launched", flush=True)
    torch.cuda.synchronize()
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120)
    assert done.stdout.count("launched") == 2 and "device-side assert" in done.stderr, done.stderr


@pytest.mark.gpu
def test_torch_compiles_cuda_graphs_find_no_workspace_in_their_pool():
    scan = kernel_of("ai__onnx__Scan")

    @torch.library.custom_op("opgauge_tests::scanned", mutates_args=())
    def scanned(state: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
        return scan(state, rows)[0]

    scanned.register_fake(lambda state, _: torch.empty_like(state))
    compiled = torch.compile(lambda state, rows: scanned(state, rows + 1), mode="reduce-overhead")
    for value in range(4):
        final = compiled(torch.zeros(8, device="cuda"), torch.full((50000, 8), float(value), device="cuda"))
        assert final.tolist() == [50000 * (value + 1)] * 8
