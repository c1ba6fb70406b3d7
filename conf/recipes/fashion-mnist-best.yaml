# The deep stem on Fashion-MNIST. Shifts are whole pixels, since resampling blurs the fabrics.
data:
  name: fashion-mnist
  validation: 0.05
  augment: {shift: 0.04, whole_pixels: true, flip: true, erase: 0.4}
model: {stem: deep}
optim: {name: muon, muon_routing: true, lr: 1e-2, schedule: linear, warmup: 0.05, weight_decay: 0.08}
train: {epochs: 28, batch_size: 250}
sweep: {metric: val/margin_loss}
