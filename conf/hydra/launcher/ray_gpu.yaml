# A Ray task for each run, with one GPU or the scenario's `gpus`. Needs the `ray` extra.
defaults:
  - ray

ray:
  init:
    include_dashboard: false
  remote:
    num_gpus: 1
