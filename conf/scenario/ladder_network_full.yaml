defaults: [ladder_network, _self_]

description: The ladder with five hidden layers, the first of them 1,000 units wide.

task: {hidden: [1000, 500, 250, 250, 250], batch_size: 100}
optimizer: {lr: 2.0e-3}
steps: 10000
