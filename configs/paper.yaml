# DRMIME as published: raw intensities, six equal levels, a wide critic, an identity start and no deformation.
model: affine
pyramid:
  size: 2048
  features: tone
  rim: 0.08  # In place of the authors' crop: the glare near a retina photograph's edge moves with the camera.
  finer: false
search:
  enabled: false
training:
  iterations: 500
  samples: 3072
  sampling: uniform
  width: 100
  weighting: equal
  rate: 0.005
  slowing: 1
  finest_correction: true
