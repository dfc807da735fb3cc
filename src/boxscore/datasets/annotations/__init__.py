"""Annotations: decoding, the raw records that formats produce, and their validation against the image."""

from boxscore.datasets.annotations.reader import (
    ANNOTATION_PROBLEM_KINDS,
    AnnotationReader,
    ManifestAnnotationReader,
    RawAnnotationReader,
    find_unverified_labels,
)

__all__ = [
    "ANNOTATION_PROBLEM_KINDS",
    "AnnotationReader",
    "ManifestAnnotationReader",
    "RawAnnotationReader",
    "find_unverified_labels",
]
