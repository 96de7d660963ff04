"""A language model writes a kernel, and the judge answers. docs/generate.md is its manual."""
