"""These helpers serve the `new_*` operators, which create a tensor."""
