"""Generate datasets with exact boxes by pasting sprites on backgrounds."""
