"""Watching and tracing unmodified scripts, each run in a process of its own."""
