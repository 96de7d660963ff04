"""The kernel's side of the judge: it loads the kernel, calls it under watch and takes timed samples."""
