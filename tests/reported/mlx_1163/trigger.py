"""This is a call on which the bug shows."""

import torch


def arguments():
    matrix = torch.randn(4, 4)
    return (matrix[:3, :3], matrix[:3, 3:]), {}
