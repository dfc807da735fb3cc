"""The typed settings that serve pipeline files, flags and the Python API alike."""
