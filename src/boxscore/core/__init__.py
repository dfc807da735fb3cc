"""Boxes, image decoding, input transforms and terminal output, which every other package uses."""
