# The paper's table 1: do routing and reconstruction help? Its architecture at a quarter of the
# width. Add model.conv_channels=256 model.primary_types=32 optim.muon_routing=true for the whole one.
data:
  name: mnist
  augment: {shift: 0.07, rotate: 11, scale: 0.12, shear: 8, stretch: 0.08}
model: {conv_channels: 64, primary_types: 8, init: authors}
optim: {name: muon, muon_routing: false, lr: 1.2e-2, schedule: linear, warmup: 0.05, weight_decay: 0.05}
train: {epochs: 2, batch_size: 200}
sweep:
  search: grid
  scheduler: none
  repeats: 3
  space:
    model.routing_iterations: {choice: [1, 3]}
    loss.reconstruction_weight: {choice: [0, 0.0005]}
