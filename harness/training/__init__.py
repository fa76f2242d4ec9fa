"""The one training loop, and the repeating of its failing step."""
