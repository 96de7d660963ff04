"""This is a call on which the bug shows."""

import torch


def arguments():
    return (torch.tensor([-2.0, 0.0, 2.0]), 0), {}
