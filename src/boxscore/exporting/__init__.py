"""Write stored results for other tools.

`selection.py` applies `--where`. `detections_table.py` maintains the flat Parquet table, and `ddl.py`
declares it and the result tables in Athena and Spark. `annotations.py` exports images for correction, in the
formats of `annotation_formats.py`.
"""
