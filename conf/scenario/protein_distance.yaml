description: Distances in predicted protein chains. Padded residues coincide under a square root.

task:
  _target_: harness.models.protein_distance.task.Folding
  error: {_target_: harness.losses.relative_error.safe, _partial_: true}
  files: null  # a PDB or mmCIF file, or a folder of them; null is the chains that ship
  width: 32
  layers: 3
  crop: 56
  batch_size: 4
optimizer: {_target_: torch.optim.Adam, lr: 1.0e-3}
steps: 600
min_score: 0.2

variants:
  naive: {task: {distance: {_target_: harness.losses.distance.naive, _partial_: true}}}
  relu: {task: {distance: {_target_: harness.losses.distance.relu, _partial_: true}}}
  masked: {task: {distance: {_target_: harness.losses.distance.masked, _partial_: true}}}
  threshold: {task: {distance: {_target_: harness.losses.distance.threshold, _partial_: true}}}
  safe: {task: {distance: {_target_: harness.losses.distance.safe, _partial_: true}}}

probe:
  op: distance
  input: position of a point, with another at 1
  range: [0.5, 1.5]
  reference: safe
  cases:
    distance: {_target_: harness.models.protein_distance.task.probe}
