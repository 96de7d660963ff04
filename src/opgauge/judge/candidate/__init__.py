"""A candidate is the kernel's side of the judge. It loads the kernel, calls it under watch and takes timed samples."""
