# Homogeneous vector capsules on three branches (Byerly, Kalganova and Dear, 2021), for a GPU.
data:
  name: mnist
  validation: 0.05
  augment:
    distribution: normal
    rotate: 30
    rotate_probability: 0.5
    shift: 0
    margin_shift: 1
    squeeze: 0.25
    cutout: 0.14  # 4×4 pixels
model: {stem: unpadded, primary: features, layers: homogeneous}
optim: {lr: 1e-3, lr_decay: 0.98, average: 0.999}
train: {epochs: 300, batch_size: 120}
sweep: {metric: val/loss}
