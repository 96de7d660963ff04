"""The peer `compile`: torch.compile of one operator."""

from collections.abc import Callable
from typing import Any

import torch


def compiled(baseline: Callable[..., Any]) -> Callable[..., Any]:
    """Specialised to the shapes of its first call. It declines what Dynamo would leave to eager mode."""
    from torch._dynamo import exc
    from torch._inductor import config

    def call(*args: Any, **kwargs: Any) -> Any:
        return baseline(*args, **kwargs)

    # Dynamo keeps at most eight versions of one piece of code, so each case gets its own.
    call.__code__ = call.__code__.replace()
    # The workers compile side by side already, and a pool for each would take the cores from a timed call.
    config.compile_threads = 1
    function = torch.compile(call, fullgraph=True, dynamic=False)

    def kernel(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except exc.Unsupported as error:
            raise NotImplementedError(f"torch.compile cannot trace it: {str(error).splitlines()[0]}") from None

    return kernel
