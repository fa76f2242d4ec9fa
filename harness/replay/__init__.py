"""Diagnosing a failed step by running it again under the tracer."""
