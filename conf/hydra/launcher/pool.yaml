# Worker processes on this machine. This one launcher is the harness's own, and no Hydra plugin.
_target_: pool
runs_per_gpu: 1
