"""This package has a reader for each file format. A reader turns a file into rows."""
