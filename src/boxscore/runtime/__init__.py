"""Hardware detection, the Ray lifecycle, and the executors that run stages."""
