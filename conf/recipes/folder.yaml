# Your own images: `capsnet train folder data.path=DIR`, or a .csv or .npz file in place of DIR.
# The deep stem with Muon, in small batches, since most folders are small.
# No flips, since a mirrored letter or arrow is another class.
data:
  name: folder
  validation: 0.15
  augment: {shift: 0.05, rotate: 5, scale: 0.05}
model: {stem: deep}
loss: {reconstruction_values: 3072}  # larger images count as much as 32×32 in colour
optim: {name: muon, lr: 1e-2, schedule: linear, warmup: 0.1, weight_decay: 0.08}
train: {epochs: 15, batch_size: 64}
