"""These helpers serve the kernels that have both passes of a definition, as an `autograd.Function`.

Such a kernel must also work under torch.compile and in a CUDA graph, so all of them keep these rules:

- It writes only to what the reference writes to, and never to a saved tensor or to the incoming gradient. So its
  backward pass can run twice.
- Every tensor that the backward pass needs goes through `save_for_backward`. None is kept from one call to the next.
- It never waits for the device.
- Its outputs are new tensors, with the strides that the reference gives.
- Only the forward pass may decline, so the backward pass takes a gradient of any layout.
"""

import torch
from torch import Tensor


def needs_backward(*tensors: Tensor | None) -> bool:
    """Whether autograd would record a call. If not, a kernel saves the host's time by going around its Function."""
    return torch.is_grad_enabled() and any(each is not None and each.requires_grad for each in tensors)
