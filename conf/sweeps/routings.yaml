# Every routing and the CNN on one small stem, with the same images, steps and learning rates.
# They train on upright digits at random places. For the test scores, plain and warped:
#   capsnet evaluate routings --all
#   capsnet evaluate routings --all data.name=affine-mnist
data: {name: placed-mnist, validation: 0.05, limit: 20000, augment: none}
model: {stem: deep, conv_channels: 32, primary_stride: 2, decoder: none}
optim: {name: muon, muon_routing: true, schedule: linear, warmup: 0.05, weight_decay: 0.05}
train: {epochs: 1}
pictures: false
sweep:
  search: grid
  scheduler: none
  repeats: 3
  space:
    model.kind: {choice: [capsnet, cnn]}
    model.routing: {choice: [dynamic, attention, inverted, self, em, variational]}
    model.routing_scale: {choice: [1, 30, 300]}  # which only dynamic has
    optim.lr: {choice: [5e-3, 1.5e-2, 4.5e-2]}
