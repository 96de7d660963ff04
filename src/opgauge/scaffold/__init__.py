"""This package gives what is needed to start on a kernel: its operator, signature, cases and skeleton."""
