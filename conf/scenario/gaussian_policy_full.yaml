defaults: [gaussian_policy, _self_]

description: The policy at four times the width, on graphs of 32 nodes.

task: {width: 256, nodes: 32, batch_size: 256}
optimizer: {lr: 5.0e-4}
steps: 5000
