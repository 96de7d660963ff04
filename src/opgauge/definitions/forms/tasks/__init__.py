"""The JSON tasks of flashinfer-bench and SOL-ExecBench: a definition, and workloads that give its cases.

`finding` and `workloads` run in the parent, and reduce the files to one `schema.Task`. A worker runs it by `loader`.
"""
