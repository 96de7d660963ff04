"""This package works out how far from the oracle WGSL's built-in functions may put an operator's answer."""
