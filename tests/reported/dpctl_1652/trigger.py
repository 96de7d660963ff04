"""This is a call on which the bug shows."""

import torch


def arguments():
    x = torch.arange(1.0, 100.0)
    return (x, x.clone()), {}
