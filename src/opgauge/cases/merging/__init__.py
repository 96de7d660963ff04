"""This package turns rows into distinct cases, with their canonical text, sizes and call counts."""
