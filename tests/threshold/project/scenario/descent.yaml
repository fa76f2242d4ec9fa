task: {_target_: descent.Parabola, curvature: 30.0, spread: 0.15}
optimizer: {_target_: torch.optim.SGD, lr: 1.0e-2}
steps: 30
variants:
  naive: {}
  safe: {task: {curvature: 1.0}}
