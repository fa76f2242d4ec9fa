description: VGG11 with Renlu for ReLU. The powers compound until the forward pass overflows.

task:
  _target_: harness.models.renlu_vgg11.task.Classification
  alpha: 1.5
  start: null     # the activation that the first weights are rescaled through; null is the variant's
  deviation: 1.5  # of each layer's output at the start
  width: 0.125
  head: 128
  dataset: digits
  root: data
  image_size: 32
  batch_size: 16
optimizer: {_target_: torch.optim.SGD, lr: 5.0e-3, momentum: 0.9}
steps: 200
min_score: 0.5

variants:
  naive: {task: {activation: {_target_: harness.losses.renlu.naive, _partial_: true}}}
  masked: {task: {activation: {_target_: harness.losses.renlu.masked, _partial_: true}}}
  safe: {task: {activation: {_target_: harness.losses.renlu.safe, _partial_: true, knee: 0.25}}}

probe:
  op: activation
  input: x
  range: [-10, 1.0e+30]
  cases:
    renlu: {_target_: harness.models.renlu_vgg11.task.probe, alpha: '${scenario.task.alpha}'}
