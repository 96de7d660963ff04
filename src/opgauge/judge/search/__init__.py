"""The search: calls that are generated around a recorded one, to find what a kernel gets wrong.

`base` shrinks the recorded call and learns which of its sizes belong together. `menu` lists the changes that can be
made to it, and `plan` combines them. `batch` judges the calls that the baseline gets right, and `shrink` reduces a
failure to the changes that cause it.
"""
