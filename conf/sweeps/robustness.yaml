# The paper's section 5.2: train on upright digits at random places, and then score warped ones with
#   capsnet evaluate robustness --all data.name=affine-mnist
# That test set is generated, and is not affNIST. The networks have a quarter of the paper's width.
data: {name: placed-mnist, augment: none}
model: {conv_channels: 64, primary_types: 8, init: authors, primary_scale: 0.25}
optim: {name: muon, muon_routing: false, lr: 1.2e-2, schedule: linear, warmup: 0.05, weight_decay: 0.05}
train: {epochs: 1, batch_size: 200}
sweep:
  search: grid
  scheduler: none
  repeats: 3
  space:
    model.kind: {choice: [capsnet, cnn]}
