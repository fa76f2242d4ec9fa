description: Soft actor-critic with three optimizers, as a script that sets no seed.

script: actor_critic.py
min_score: 0.5

variants:
  naive: {}
  safe: {args: [--stable-log-prob]}
