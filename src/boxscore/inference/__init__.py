"""Engines that run a model, and the mapping from images to detections."""
