task: {_target_: small.Large}
optimizer: {_target_: torch.optim.SGD, lr: 1.0e-3}
steps: 4
variants:
  naive: {task: {fail_at: 2}}
  safe: {}
