"""The PyTorch reference for Scan. It puts the initial state before the steps, and takes their cumulative sum."""

import torch


def ai__onnx__Scan_kernel_impl(
    initial_state: torch.Tensor, scan_input: torch.Tensor, reverse: int = 0
) -> tuple[torch.Tensor, torch.Tensor]:
    wide = torch.promote_types(scan_input.dtype, torch.float32) if scan_input.is_floating_point() else scan_input.dtype
    steps = scan_input.flip(0) if reverse else scan_input
    states = torch.cat([initial_state[None], steps]).to(wide).cumsum_(0).to(scan_input.dtype)
    return states[-1].clone(), states[1:].flip(0) if reverse else states[1:]
