# DeepCaps (Rajasegaran et al., 2019) as in the authors' code, on CIFAR-10 enlarged to 64×64.
# For a GPU. Not run to the end; see docs/networks.md.
data:
  name: cifar10
  image_size: 64
  validation: 0.1
  augment: {shift: 0.1, scale: 0.1, flip: true}
model:
  stem: normalized
  primary: residual
  class_dim: 32
  routing_bias: true
  routing_gradient: all
  decoder: class_independent
loss: {reconstruction_weight: 0.00051}  # × 784 values: 0.4 × the mean squared error
optim: {lr_decay: 0.933}  # 0.5 in 10 epochs
train: {epochs: 100, batch_size: 256}
