"""A kernel's time, beside the baseline's and the floor."""
