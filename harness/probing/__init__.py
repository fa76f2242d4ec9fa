"""Evaluating an op over its inputs, to find where it breaks."""
