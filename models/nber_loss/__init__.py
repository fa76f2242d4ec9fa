"""A neural decoder for a Reed-Muller code, trained on the negative bit error rate loss."""
