"""The step from rows to distinct cases: canonical text, sizes and call counts."""
