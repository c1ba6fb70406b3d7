# The deep stem on MNIST, with routing and the decoder.
data:
  name: mnist
  validation: 0.05
  augment: {shift: 0.07, rotate: 12, scale: 0.12, shear: 10, stretch: 0.1}
model: {stem: deep}
optim: {name: muon, muon_routing: true, lr: 4e-3, schedule: linear, warmup: 0.05, weight_decay: 0.08}
train: {epochs: 20, batch_size: 200}
# With about ten mistakes among the validation images, their count is too coarse to pick an epoch.
sweep: {metric: val/margin_loss}
