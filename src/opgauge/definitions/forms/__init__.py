"""One loader for each form of definition."""
