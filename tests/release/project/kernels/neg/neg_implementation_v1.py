"""This kernel passes with a warning, since its output has other strides than ATen's."""


def neg_kernel_impl(x):
    return (x * -1).contiguous()
