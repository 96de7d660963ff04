"""This is a call on which the bug shows."""

import torch


def arguments():
    return (torch.randn(16), 4), {"values": torch.zeros(8)[::2], "indices": torch.zeros(8, dtype=torch.int64)[::2]}
