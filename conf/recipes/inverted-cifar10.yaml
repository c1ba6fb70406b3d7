# Inverted dot-product attention routing on a ResNet (Tsai, Srivastava, Goh and Salakhutdinov, 2020),
# with the authors' schedule. Not run to the end; docs/networks.md lists the differences.
data:
  name: cifar10
  validation: 0.1
  augment: {shift: 0.125, whole_pixels: true, flip: true}
model:
  stem: resnet
  resnet_widths: [64, 128]
  resnet_blocks: [3, 4]
  resnet_strides: [1, 2]
  primary: layer_norm
  primary_types: 32
  primary_dim: 16
  primary_kernel: 1
  layers: concurrent
  conv_capsules:
    - {types: 32, dim: 16, kernel: 3, stride: 2, padding: 0}
    - {types: 32, dim: 16, kernel: 3, stride: 1, padding: 0}
  matrix_poses: true
  vote_gain: 0.333  # the authors' initialization of the convolutional capsules
  decoder: none
optim:
  name: sgd
  lr: 0.1
  weight_decay: 5e-4
  schedule: step
  milestones: [0.428571, 0.714286]  # after 150 and 250 epochs
train: {epochs: 350, batch_size: 128}
