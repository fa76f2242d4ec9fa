"""Plain typed data that the other packages pass around. It needs no torch."""
