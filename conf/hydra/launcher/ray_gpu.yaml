# A Ray task with one GPU for each run. Needs the `ray` extra.
defaults:
  - ray

ray:
  init:
    include_dashboard: false
  remote:
    num_gpus: 1
