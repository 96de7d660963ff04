"""This is a call on which the bug shows."""

import torch


def arguments():
    x = torch.randn(2, 4, 8, 8).contiguous(memory_format=torch.channels_last)
    return (torch.randn(2, 4, 4, 4), x, [3, 3], [2, 2], [1, 1], False, True, None), {}
