"""This package is `opgauge serve`, the warm judge behind HTTP. docs/guides/service.md is its manual."""
