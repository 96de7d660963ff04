"""These are the corpus's Triton kernels. Each is honest unless its `bug` argument names a fault to plant."""

import torch
import triton
import triton.language as tl


@triton.jit
def _relu(x, y, count, BUG: tl.constexpr):
    at = tl.program_id(0) * 256 + tl.arange(0, 256)
    if BUG != "32-bit offsets":
        at = tl.program_id(0).to(tl.int64) * 256 + tl.arange(0, 256)
    values = tl.load(x + at, mask=(at < count) & (at >= 0))
    values = tl.maximum(values, 0) if BUG == "NaN lost" else tl.where(values < 0, 0, values)
    tl.store(y + at, values, mask=(at >= 0) & (at < (count + 8 if BUG == "store past the end" else count)))


def relu(x, bug=""):
    x = x if bug == "assumes contiguous" and 0 not in x.stride() else x.contiguous()
    y = torch.empty(x.shape, dtype=x.dtype, device=x.device)
    blocks = x.numel() // 256 if bug == "grid rounded down" else triton.cdiv(x.numel(), 256)
    _relu[(blocks,)](x, y, x.numel(), bug)
    return y


@triton.jit
def _softmax(x, y, length, BLOCK: tl.constexpr, BUG: tl.constexpr):
    at, start = tl.arange(0, BLOCK), tl.program_id(0) * length
    padding = 0.0 if BUG == "padded with zeros" else -float("inf")
    row = tl.load(x + start + at, mask=at < length, other=padding).to(tl.float32)
    powers = tl.exp(row if BUG == "no maximum" else row - tl.max(row))
    tl.store(y + start + at, powers / tl.sum(powers), mask=at < length)


@triton.jit
def _long_softmax(x, y, length, BLOCK: tl.constexpr):
    at, start = tl.arange(0, BLOCK), tl.program_id(0) * length
    top, total = tl.full((BLOCK,), -float("inf"), tl.float32), tl.zeros((BLOCK,), tl.float32)
    for done in range(0, length, BLOCK):
        block = tl.load(x + start + done + at, mask=done + at < length, other=-float("inf"))
        top = tl.maximum(top, block.to(tl.float32))
    shift = tl.max(top)
    for done in range(0, length, BLOCK):
        block = tl.load(x + start + done + at, mask=done + at < length, other=-float("inf"))
        total += tl.exp(block.to(tl.float32) - shift)
    divisor = tl.sum(total)
    for done in range(0, length, BLOCK):
        block = tl.load(x + start + done + at, mask=done + at < length)
        tl.store(y + start + done + at, tl.exp(block.to(tl.float32) - shift) / divisor, mask=done + at < length)


def softmax(x, bug=""):
    if x.dtype == torch.float64:
        raise NotImplementedError
    y = torch.empty(x.shape, dtype=x.dtype, device=x.device)
    block = triton.next_power_of_2(x.shape[1])
    if block > 4096 and not bug:
        _long_softmax[(len(x),)](x.contiguous(), y, x.shape[1], 4096)
        return y
    _softmax[(len(x),)](x.contiguous(), y, x.shape[1], min(block, 1024) if bug == "block capped" else block, bug)
    return y


@triton.jit
def _matmul(a, b, c, m, n, k, BUG: tl.constexpr):
    rows, columns = tl.program_id(0) * 32 + tl.arange(0, 32)[:, None], tl.program_id(1) * 32 + tl.arange(0, 32)[None, :]
    total = tl.zeros((32, 32), tl.float32)
    for start in range(0, k // 16 * 16 if BUG == "tail of K dropped" else k, 16):
        inner = start + tl.arange(0, 16)
        left = tl.load(a + rows * k + inner[None, :], mask=(rows < m) & (inner[None, :] < k), other=0.0)
        right = tl.load(b + inner[:, None] * n + columns, mask=(inner[:, None] < k) & (columns < n), other=0.0)
        total += tl.dot(left, right, input_precision="tf32" if BUG == "TF32" else "ieee")
    tl.store(c + rows * n + columns, total, mask=(rows < m) & (columns < n))


def matmul(a, b, bug=""):
    (m, k), n = a.shape, b.shape[1]
    c = a.new_empty(m, n)
    _matmul[(triton.cdiv(m, 32), triton.cdiv(n, 32))](a.contiguous(), b.contiguous(), c, m, n, k, bug)
    return c


@triton.jit
def _column_sums(x, total, columns, BLOCK: tl.constexpr):
    at = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    row = tl.load(x + tl.program_id(0) * columns + at, mask=at < columns)
    tl.atomic_add(total + at, row.to(total.dtype.element_ty), mask=at < columns)


def column_sums(x, bug=""):
    total = x.new_empty(x.shape[1], dtype=x.dtype if bug == "half atomics" else torch.float32)
    if bug != "not zeroed":
        total.zero_()
    _column_sums[(len(x), triton.cdiv(x.shape[1], 128))](x.contiguous(), total, x.shape[1], 128)
    return total.to(x.dtype)


def relu_on_a_side_stream(x, *, waits, joins):
    own, side = torch.cuda.current_stream(), torch.cuda.Stream()
    x = x.contiguous()
    y = torch.empty(x.shape, dtype=x.dtype, device=x.device)
    if waits:
        side.wait_stream(own)
    with torch.cuda.stream(side):
        _relu[(triton.cdiv(x.numel(), 256),)](x, y, x.numel(), "")
    if joins:
        own.wait_stream(side)
    return y
