# Fewer steps and samples, and no levels finer than the working size.
pyramid:
  finer: false
training:
  iterations: 120
  samples: 1024
