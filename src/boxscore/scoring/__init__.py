"""Incremental batch inference, which stores exactly one row per image and model.

`workflows/score.py` selects the models (`selection`, `pins`) and calls `pipeline.score_images`. That finds
the outdated rows (`pending`) and assigns each image to a file (`scoring_pass`). Workers decode the images
(`loading`), run the models (`stages`), and write `predictions/MODEL_ID/NNNNNN.parquet` (`row_writer`).
"""
