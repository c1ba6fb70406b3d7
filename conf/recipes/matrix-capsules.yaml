# Matrix capsules with EM routing (Hinton, Sabour and Frosst, 2018), with A = B = C = D = 32.
# docs/networks.md has the command for smallNORB, and the differences from the paper.
data:
  name: mnist
  validation: 0.05
  augment: {shift: 0.07}
model:
  conv_channels: 32
  conv_kernel: 5
  conv_stride: 2
  primary_types: 32
  primary_dim: 16
  primary_kernel: 1
  primary_stride: 1
  conv_capsules:
    - {types: 32, dim: 16, kernel: 3, stride: 2, padding: 0}
    - {types: 32, dim: 16, kernel: 3, stride: 1, padding: 0}
  matrix_poses: true
  shared_weights: true
  coordinate_addition: true
  routing: em
  # The logits grow with the number of inputs: at 0.01, the class scores start near 1.
  inverse_temperature: 0.003
  decoder: none
optim: {lr: 1e-2, schedule: linear, warmup: 0.05}
train: {epochs: 10, batch_size: 32}
