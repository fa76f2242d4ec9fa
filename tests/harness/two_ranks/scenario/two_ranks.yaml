command: [torchrun, --nproc-per-node, "{gpus}", --master-addr, 127.0.0.1, train.py]
args: ["{floor}", "{run_dir}"]
env: {GLOO_SOCKET_IFNAME: lo}
gpus: 2
variants:
  naive: {params: {floor: 0}}
  safe: {params: {floor: 1.0e-6}}
