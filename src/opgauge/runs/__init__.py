"""A run: pairs cases with kernels, resumes, dispatches and stores."""
