"""Spreading runs over worker processes, devices and clusters."""
