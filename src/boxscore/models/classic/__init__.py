"""Classic detection and localization methods, as baselines."""
