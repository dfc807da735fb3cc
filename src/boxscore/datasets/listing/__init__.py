"""List the files of a dataset in a directory, a bucket or a ZIP file."""
