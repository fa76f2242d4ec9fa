defaults: [nber_loss, _self_]

description: The decoder for the (64, 7) Reed-Muller code, with a wider and deeper network.

task: {variables: 6, noise: 1.5, hidden: [512, 512, 256], batch_size: 1024}
optimizer: {lr: 1.0e-3}
steps: 10000
