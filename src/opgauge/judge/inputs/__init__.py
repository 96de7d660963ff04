"""A case's inputs: seeded values, laid out in memory as the case describes."""
