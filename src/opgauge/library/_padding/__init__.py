"""This is the kernel behind `constant_pad_nd` and `slice_backward`."""
