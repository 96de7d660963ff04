"""One loader for each kind of kernel."""
