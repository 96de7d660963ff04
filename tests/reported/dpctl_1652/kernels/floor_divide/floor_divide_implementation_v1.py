"""This kernel divides and rounds down. It finds the remainder first, so that the quotient is exact."""

import torch

BUG = True


def floor_divide_kernel_impl(a, b):
    dtype = torch.result_type(a, b)
    # ATen keeps a single divisor in float32 when the result has half precision.
    single = not isinstance(b, torch.Tensor) or b.numel() == 1
    divisor_dtype = torch.promote_types(dtype, torch.float32) if single and dtype.is_floating_point else dtype
    wide = torch.float64 if dtype.is_floating_point else torch.int64
    a = torch.as_tensor(a, dtype=wide).to(dtype).to(wide)
    b = torch.as_tensor(b, dtype=wide).to(divisor_dtype).to(wide)
    left = torch.fmod(a, b)
    borrow = ((left != 0) & ((left < 0) != (b < 0))).to(wide)
    if not dtype.is_floating_point:
        return (torch.div(a, b, rounding_mode="trunc") - borrow).to(dtype)
    result = torch.where(b == 0, a / b, (((a - left) / b).round() - borrow).copysign(a / b))
    if BUG and dtype == torch.float32:
        # A product with the rounded reciprocal stands for the GPU's approximate division.
        estimate = (a.float() * b.float().reciprocal()).floor()
        result = torch.where((left == 0) & (estimate == result - 1), estimate, result)
    return result.to(dtype)
