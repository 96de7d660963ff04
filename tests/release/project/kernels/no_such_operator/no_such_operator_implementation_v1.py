def no_such_operator_kernel_impl(x):
    return x
