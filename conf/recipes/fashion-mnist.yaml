# The paper's architecture on Fashion-MNIST. Shifts are whole pixels, since resampling blurs fabrics.
data:
  name: fashion-mnist
  validation: 0.05
  augment: {shift: 0.04, whole_pixels: true, flip: true, erase: 0.2}
optim: {name: muon, muon_routing: true, lr: 5e-3, schedule: linear, warmup: 0.03, weight_decay: 0.05}
train: {epochs: 20}
sweep: {metric: val/margin_loss}
