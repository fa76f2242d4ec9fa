description: A GAN with a gradient penalty, as a script. A flat critic puts 0 under a root.

script: gan.py
args: [--seed, "{seed}"]
min_score: 0.5

variants:
  naive: {}
  safe: {args: [--seed, "{seed}", --epsilon, 1e-12]}
