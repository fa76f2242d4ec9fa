defaults:
  - _schema  # harness/sweep/planning/schema.py: the types, and the defaults of a scenario's optional keys
  - scenario: ???
  - override hydra/launcher: pool
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none
  - _self_

seed: 0..19
variant: null     # naive and safe, or all of a scenario that lacks those
device: auto      # every visible GPU, or else the CPU
workers: null     # as many as the devices allow
force: false      # repeat runs that have already ended
time_limit: null  # seconds for one run
# max_snapshot_mb and max_output_mb have their defaults in the schema.

hydra:
  output_subdir: null
  job:
    name: nan-harness
    chdir: false
  sweep:
    dir: .nan-harness/launcher/${now:%Y-%m-%d_%H-%M-%S_%f}  # only cluster launchers write here
