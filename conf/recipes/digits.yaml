# The full model on scikit-learn's 1,797 handwritten digits. Needs no download.
data:
  name: digits
  validation: 0.2
  augment: {shift: 0.05}
optim: {lr: 1.5e-3, schedule: linear, warmup: 0.1}
train: {epochs: 10, batch_size: 50}
