"""This module makes `python -m opgauge` the same as the `opgauge` command."""

from opgauge.cli import main

if __name__ == "__main__":
    main()
