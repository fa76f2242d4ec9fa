description: A ladder network whose denoiser starts at 0, so batch norm meets a variance of 0.

task:
  _target_: harness.models.ladder_network.task.SemiSupervised
  normalise: {_target_: harness.losses.batch_norm.naive, _partial_: true}
  eps: 1.0e-5
  start: 0.0  # of the denoiser's coefficients
  hidden: [128, 64]
  noise: 0.3
  labels_per_class: 10
  batch_size: 32
optimizer: {_target_: torch.optim.Adam, lr: 5.0e-3}
steps: 500
min_score: 0.7

variants:
  naive: {}
  tiny_init: {task: {start: 1.0e-5}}
  safe: {task: {normalise: {_target_: harness.losses.batch_norm.safe, _partial_: true}}}

probe:
  op: normalise
  input: deviation of the batch
  range: [-1, 1]
  cases:
    batch norm: {_target_: harness.models.ladder_network.task.probe, eps: '${scenario.task.eps}'}
