"""What someone needs to start on a kernel: its operator, signature, cases and skeleton."""
