"""This package presents cases and results: as tables, scores, summaries, SQL and an HTML page."""
