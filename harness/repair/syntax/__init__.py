"""Reading tensor code whatever its style, and editing it in place."""
