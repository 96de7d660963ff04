"""These comparisons let a later release add to what was recorded, but not remove, reorder or change it."""

import pytest

# These columns follow a result's own fields, so a new field moves them along.
_TRAILING = ("samples", "run")


def assert_same_fields_first(new, old):
    """A program may read columns by position, so new ones must come after the old."""
    leading = [name for name in old if name not in _TRAILING]
    assert list(new)[: len(leading)] == leading
    assert set(old) <= set(new)


def assert_same_rows(new, old):
    assert len(new) == len(old) > 0
    for new_row, old_row in zip(new, old, strict=True):
        assert_same_fields_first(new_row, old_row)
        assert {name: _number(new_row[name]) for name in old_row} == {
            name: _about(_number(value)) for name, value in old_row.items()
        }


def _number(value):
    """A CSV cell is text, and its floats must be compared as floats too."""
    try:
        return float(value) if isinstance(value, str) and "." in value else value
    except ValueError:
        return value


def _about(value):
    """Scores go through exp and log, whose last digit differs between C libraries."""
    return pytest.approx(value, rel=1e-12, abs=0) if isinstance(value, float) else value
