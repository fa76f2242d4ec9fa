# Worker processes on this machine.
_target_: harness.sweep.launching.launcher.PoolLauncher
runs_per_gpu: 1
