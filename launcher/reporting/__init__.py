"""Formatting for the user: terminal output, the HTML report, and experiment trackers."""
