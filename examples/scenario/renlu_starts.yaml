defaults: [renlu_vgg11, _self_]

description: renlu_vgg11, with each activation also starting from the other's weights.

variants:
  naive_from_safe:
    task:
      activation: {_target_: harness.losses.renlu.naive, _partial_: true}
      start: {_target_: harness.losses.renlu.safe, _partial_: true, knee: 0.25}
  safe_from_naive:
    task:
      activation: {_target_: harness.losses.renlu.safe, _partial_: true, knee: 0.25}
      start: {_target_: harness.losses.renlu.naive, _partial_: true}
