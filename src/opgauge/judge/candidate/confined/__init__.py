"""This package holds the candidate whose kernel runs in a confined child, and the child's own side of it."""
