"""This package measures a kernel's time, its baseline's and the floor, and checks the calls that it times."""
