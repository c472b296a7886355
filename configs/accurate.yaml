# More starts, and longer training on more samples.
search:
  candidates: 16
training:
  iterations: 600
  samples: 3072
