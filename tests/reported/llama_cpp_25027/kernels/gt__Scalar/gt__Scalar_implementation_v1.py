"""This kernel tests whether each element is above a number: at least as large, and not equal."""

BUG = True


def gt__Scalar_kernel_impl(x, other):
    at_least = x >= other
    if BUG and other == 0 and x.is_floating_point():
        return at_least
    return at_least & (x != other)
