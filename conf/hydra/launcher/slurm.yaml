# A Slurm job for each run, with one GPU or the scenario's `gpus`. Needs the `slurm` extra.
defaults:
  - submitit_slurm

gpus_per_node: 1
cpus_per_task: 2
timeout_min: 240
array_parallelism: 64
