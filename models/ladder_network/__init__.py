"""A ladder network, semi-supervised on handwritten digits."""
