"""This package gives BackendBench's suites, scores and output files, from an ordinary run."""
