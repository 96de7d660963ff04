"""This kernel earns a different status for each length of vector."""

import os
import signal
import time


def relu_kernel_impl(x):
    match x.shape:
        case (2,):
            return x.clamp_min(0) + 1
        case (3,):
            raise ValueError("three is a crowd")
        case (4,):
            os.kill(os.getpid(), signal.SIGKILL)
        case (5,):
            return x.relu()
        case (6,):
            raise NotImplementedError("not six")
        case (8,):
            time.sleep(600)
    return x.clamp_min(0)
