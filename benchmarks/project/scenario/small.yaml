task: {_target_: small.Task}
optimizer: {_target_: torch.optim.SGD, lr: 1.0e-3}
steps: 600
variants:
  naive: {task: {fail_at: 1000}}
  safe: {}
