defaults: [protein_distance, _self_]

description: Crops of 256 residues and a deeper network. Best with scenario.task.files=FOLDER.

task: {width: 256, layers: 8, crop: 256, batch_size: 16}
optimizer: {lr: 3.0e-4}
steps: 5000
