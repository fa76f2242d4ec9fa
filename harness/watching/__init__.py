"""The cheap checks that every step gets."""
