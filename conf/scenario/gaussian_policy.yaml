description: A squashed Gaussian policy over graphs. tanh rounds to 1, and its correction is log 0.

task:
  _target_: harness.models.gaussian_policy.task.PolicyGradient
  entropy_weight: 0.02
  width: 64
  layers: 2
  nodes: 8
  batch_size: 64
optimizer: {_target_: torch.optim.Adam, lr: 2.0e-3}
steps: 600
min_score: 0.4

variants:
  naive: {task: {log_prob: {_target_: harness.losses.squashed_gaussian.naive, _partial_: true}}}
  atanh: {task: {log_prob: {_target_: harness.losses.squashed_gaussian.atanh, _partial_: true}}}
  epsilon: {task: {log_prob: {_target_: harness.losses.squashed_gaussian.epsilon, _partial_: true}}}
  safe: {task: {log_prob: {_target_: harness.losses.squashed_gaussian.safe, _partial_: true}}}

probe:
  op: log_prob
  input: action before tanh
  range: [-30, 30]
  reference: safe
  cases:
    log-density: {_target_: harness.models.gaussian_policy.task.probe}
