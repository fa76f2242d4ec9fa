"""The built-in scenarios' networks, data and tasks. The ops under test arrive as arguments."""
