"""From images to feature pyramids on the device."""
