"""Edge cases: calls derived from a recorded one, with an unusual layout, size or dtype."""
