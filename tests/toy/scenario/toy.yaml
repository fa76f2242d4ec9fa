task: {_target_: toy.Toy}
optimizer: {_target_: torch.optim.Adam, lr: 1.0e-2}
steps: 30
variants:
  naive: {task: {root: {_target_: toy.root, _partial_: true}}}
  safe: {task: {root: {_target_: toy.floored_root, _partial_: true}}}
