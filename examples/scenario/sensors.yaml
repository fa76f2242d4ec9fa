description: A Dataset standardises each window of a sensor, and a clipped window is flat.

task: {_target_: sensors.Task, clip: 2.5, workers: 2}
optimizer: {_target_: torch.optim.Adam, lr: 1.0e-2}
steps: 64
min_score: 0.9

variants:
  naive: {task: {prepare: {_target_: sensors.standardise, _partial_: true}}}
  safe: {task: {prepare: {_target_: sensors.standardise_safely, _partial_: true}}}
