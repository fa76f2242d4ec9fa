"""Watching a loop: step events, the checks of every step, and the recorder."""
