# The paper's architecture on MNIST, with Muon and a short schedule.
data:
  name: mnist
  augment: {shift: 0.07, rotate: 11, scale: 0.12, shear: 8, stretch: 0.08}
optim: {name: muon, muon_routing: true, lr: 3e-3, schedule: linear, warmup: 0.05, weight_decay: 0.05}
train: {epochs: 8}
