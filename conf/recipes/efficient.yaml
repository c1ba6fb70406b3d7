# Efficient-CapsNet (Mazzia, Salvetti and Chiaberge, 2021) on MNIST: 161,824 parameters before the decoder.
data:
  name: mnist
  validation: 0.05
  augment: {shift: 0.07, rotate: 15, scale: 0.1, stretch: 0.1, erase: 0.1}
model: {stem: efficient, routing: attention}
optim: {name: muon, lr: 5e-3, schedule: linear, warmup: 0.05, weight_decay: 0.05}
train: {epochs: 30, batch_size: 200}
sweep: {metric: val/margin_loss}
