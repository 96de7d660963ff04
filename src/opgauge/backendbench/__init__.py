"""BackendBench's suites, scores and files, over an ordinary run. docs/backendbench.md is the manual."""
