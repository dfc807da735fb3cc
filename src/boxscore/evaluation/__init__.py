"""Match detections to the ground truth, compute metrics and rank models."""
