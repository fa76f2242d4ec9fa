defaults: [renlu_vgg11, _self_]

description: The full VGG11 on Imagenette at 227 pixels, for a GPU. The images are a download.

task: {width: 1.0, head: 4096, dataset: imagenette, image_size: 227, batch_size: 4}
optimizer: {lr: 1.0e-3}
steps: 10000
min_score: 0.3
