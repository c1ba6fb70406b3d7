# Your own photos or scans: `capsnet train photos data.path=DIR`, or a .csv or .npz file for DIR.
# `capsnet sweep photos` also searches the head, a linear one included. See docs/photos.md.
data:
  name: folder
  validation: 0.15
  resize: stretch
  # Without effect until the backbone trains, or train.cached_views is not 1.
  augment: {shift: 0, crop: 0.6, colour: 0.2}
model: {stem: pretrained, feature_depths: 4, pool: 2, class_scores: softmax}
loss: {name: cross_entropy}
optim: {lr: 3e-3, schedule: linear, warmup: 0.1}
train: {epochs: 10, batch_size: 64}
sweep: {metric: val/loss}  # on a few hundred images, steadier than accuracy
