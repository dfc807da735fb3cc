"""Read the results of other tools for `evaluate`, and resolve them against a dataset."""
