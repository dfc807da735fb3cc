"""The `Detector` interface, its implementations, their presets and their export. Nothing here uses Ray."""
