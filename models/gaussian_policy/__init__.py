"""A squashed Gaussian policy over graphs, trained by policy gradient."""
