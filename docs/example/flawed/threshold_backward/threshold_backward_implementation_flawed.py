"""ReLU's backward pass as it is often written, with a bug that `make run` shows opgauge catching.

It is exact on every finite input, so a test on random values passes it. But a NaN is not above the threshold, so it
zeroes a gradient that PyTorch passes on. And an infinite gradient times zero is NaN, where PyTorch gives zero.
"""


def threshold_backward_kernel_impl(grad_output, self, threshold):
    return grad_output * (self > threshold)
