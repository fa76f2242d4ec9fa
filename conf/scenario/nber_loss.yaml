description: A Reed-Muller decoder. One confident mistake gives a finite loss and a NaN gradient.

task:
  _target_: harness.models.nber_loss.task.Decoding
  weight: 1.0  # the paper's lambda
  order: 1
  variables: 4
  noise: 0.9
  hidden: [128, 64]
  batch_size: 128
optimizer: {_target_: torch.optim.Adam, lr: 3.0e-3}
steps: 1500
min_score: 0.9

variants:
  naive: {task: {loss: {_target_: harness.losses.nber.naive, _partial_: true}}}
  clamped: {task: {loss: {_target_: harness.losses.nber.clamped, _partial_: true}}}
  thread_fix: {task: {loss: {_target_: harness.losses.nber.thread_fix, _partial_: true}}}
  safe: {task: {loss: {_target_: harness.losses.nber.safe, _partial_: true}}}

probe:
  op: loss
  input: logit
  range: [-200, 200]
  reference: safe
  cases:
    wrong bit:
      _target_: harness.models.nber_loss.task.probe
      weight: ${scenario.task.weight}
      right: false
    right bit:
      _target_: harness.models.nber_loss.task.probe
      weight: ${scenario.task.weight}
      right: true
