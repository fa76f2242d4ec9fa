script: descend.py
args: [--seed, "{seed}", --lr, "{lr}"]
params: {lr: 1.0e-2}
variants:
  naive: {}
  slow: {params: {lr: 1.0e-3}}
