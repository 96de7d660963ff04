"""This is a call on which the bug shows."""

import torch


def arguments():
    return (torch.randn(32), 1.0, 1.0, 2.0), {}
