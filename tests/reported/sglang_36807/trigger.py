"""This is a call on which the bug shows."""

import torch


def arguments():
    return (1 + torch.randperm(8192)[None] / 65536, 2048), {}
