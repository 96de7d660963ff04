"""Cases and results as text."""
