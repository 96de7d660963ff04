"""This kernel computes both passes of SwiGLU, element by element in float32.

The forward pass reads two tensors and writes one. The backward pass reads three and writes two. The code is in
`_activations/`.
"""

from torch import Tensor

from .._activations.gated import gated


def swiglu_kernel_impl(gate: Tensor, up: Tensor) -> Tensor:
    return gated(gate, up, is_gelu=False)
