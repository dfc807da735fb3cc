"""R-CNN's regions: selective search (Uijlings et al., 2013), warping and NMS, without torch."""

from collections.abc import Callable, Iterator

import cv2
import numpy as np

from boxscore.core.boxes import MIN_STORED_SCORE, Detections, compute_box_area
from boxscore.models.spec import NetworkSpec

_SEGMENT_SCALE = (
    50  # a third of OpenCV's default, which gives far fewer than 2,000 regions at this input size
)
_MIN_REGION_SIDE = 8
_CROP_BATCH_SIZE = 128
_NMS_IOU = 0.3
_PADDING_COLOR = (124, 116, 104)  # ImageNet's mean, for the part of a crop that lies outside the image

cv2.setNumThreads(1)  # each worker has one core


class RegionEngine:
    """Detects objects in whole images by running `detect_crops` on each region proposal."""

    def __init__(self, detect_crops: Callable[[np.ndarray], Detections], spec: NetworkSpec) -> None:
        self._detect_crops, self._spec = detect_crops, spec

    def __call__(self, pixels: np.ndarray, max_detections: int | None = None) -> Detections:
        """Return detections in input pixels for uint8 `pixels` (N, H, W, 3)."""
        shape = (len(pixels), max_detections or self._spec.max_detections)
        detections = Detections(
            np.zeros((*shape, 4), np.float32), np.zeros(shape, np.float32), np.zeros(shape, int)
        )
        for index, image in enumerate(pixels):
            for slots, values in zip(detections, self._detect_image(image, shape[1]), strict=True):
                slots[index, : len(values)] = values
        return detections

    def _detect_image(
        self, image: np.ndarray, max_detections: int
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        regions = propose_regions(image, self._spec.options["proposals"])
        parts = map(self._detect_crops, iter_region_crops(image, regions, self._spec))
        boxes, scores, labels = map(np.concatenate, zip(*parts, strict=True))
        if not (np.isfinite(boxes).all() and np.isfinite(scores).all()):  # NMS would discard the NaN
            return np.zeros((1, 4)), np.full(1, np.nan), np.zeros(1, int)
        corners, pixel_sizes_wh = _compute_crop_transforms(regions, self._spec)
        boxes = (boxes * np.tile(pixel_sizes_wh, 2)[:, None] + np.tile(corners, 2)[:, None]).reshape(-1, 4)
        boxes, scores, labels = boxes.clip(0, image.shape[1::-1] * 2), scores.ravel(), labels.ravel()
        boxes_xywh = np.concatenate([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]], axis=1)
        kept = cv2.dnn.NMSBoxesBatched(
            boxes_xywh.tolist(), scores.tolist(), labels.tolist(), MIN_STORED_SCORE, _NMS_IOU
        )
        indices = np.array(kept, int)[:max_detections]
        return boxes[indices], scores[indices], labels[indices]


def propose_regions(image: np.ndarray, max_count: int) -> np.ndarray:
    """Return the largest regions (at most `max_count`, 4) of fast selective search, including the image."""
    search = cv2.ximgproc.segmentation.createSelectiveSearchSegmentation()
    search.setBaseImage(cv2.cvtColor(image, cv2.COLOR_RGB2BGR))
    search.switchToSelectiveSearchFast(base_k=_SEGMENT_SCALE, inc_k=_SEGMENT_SCALE)
    # OpenCV's order differs from call to call, but its set of regions does not.
    regions = np.unique(np.array([(0, 0, *image.shape[1::-1]), *search.process()], np.float32), axis=0)
    regions = regions[regions[:, 2:].min(axis=1) >= _MIN_REGION_SIDE]
    regions[:, 2:] += regions[:, :2]
    return regions[np.argsort(-compute_box_area(regions), kind="stable")[:max_count]]


def iter_region_crops(image: np.ndarray, regions: np.ndarray, spec: NetworkSpec) -> Iterator[np.ndarray]:
    """Yield batches of `regions` (R, 4), each with its context and warped to the network's input size."""
    corners, pixel_sizes_wh = _compute_crop_transforms(regions, spec)
    crop_to_image = np.zeros((len(regions), 2, 3))
    crop_to_image[:, [0, 1], [0, 1]] = pixel_sizes_wh
    crop_to_image[:, :, 2] = corners + pixel_sizes_wh / 2 - 0.5  # OpenCV counts from the first pixel's centre
    flags, size_wh = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP, (spec.width, spec.height)
    for start in range(0, len(regions), _CROP_BATCH_SIZE):
        warps = crop_to_image[start : start + _CROP_BATCH_SIZE]
        yield np.stack(
            [cv2.warpAffine(image, warp, size_wh, flags=flags, borderValue=_PADDING_COLOR) for warp in warps]
        )


def _compute_crop_transforms(regions: np.ndarray, spec: NetworkSpec) -> tuple[np.ndarray, np.ndarray]:
    """Return each crop's origin (R, 2) and the size of its pixels (R, 2), in image pixels."""
    context = spec.options["context"]
    sizes_wh = (regions[:, 2:] - regions[:, :2]) / (1 - 2 * context)
    return regions[:, :2] - context * sizes_wh, sizes_wh / (spec.width, spec.height)
