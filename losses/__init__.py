"""The ops under test. Each module holds a `naive` op beside the `safe` one that replaces it."""
