"""Searching one numeric setting for the value at which runs begin to fail, or to stall."""
