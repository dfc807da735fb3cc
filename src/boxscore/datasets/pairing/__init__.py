"""Match label files, the image names inside them, and split lists to the listed images."""
