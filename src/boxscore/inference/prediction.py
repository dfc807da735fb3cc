"""The result of `Model.predict` for one image, and its display in a notebook."""

import io
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from boxscore.errors import BoxscoreError
from boxscore.inference.inputs import InputImage, create_image_reader

_MAX_DISPLAY_WH = (1280, 1280)
_MAX_RETAINED_BYTES = 64 << 20


class Detection(NamedTuple):
    """One detected object. Coordinates are in pixels of the image after its EXIF rotation."""

    label: str
    score: float
    xmin: float
    ymin: float
    xmax: float
    ymax: float


class _RecentImages:
    """Keeps the latest images alive, so that the stored predictions of a video do not retain every frame."""

    def __init__(self) -> None:
        self._images: deque[InputImage] = deque()
        self._byte_count, self._lock = 0, threading.Lock()

    def retain_image(self, image: InputImage) -> Callable[[], InputImage | None]:
        """Return a function that returns `image`, or None after later images have displaced it."""
        with self._lock:
            self._images.append(image)
            self._byte_count += image.byte_count
            while self._byte_count > _MAX_RETAINED_BYTES and len(self._images) > 1:
                self._byte_count -= self._images.popleft().byte_count
        return weakref.ref(image)


_recent_images = _RecentImages()


class Prediction(list[Detection]):
    """One image's detections by descending score: a list that a notebook displays as the annotated image."""

    def __init__(self, detections: Iterable[Detection] = (), image: InputImage | None = None) -> None:
        super().__init__(detections)
        self._read_image: Callable[[], InputImage | None] | None = None
        if image and image.location:
            self._read_image = create_image_reader(image.location, image.value_range)
        elif image:
            self._read_image = _recent_images.retain_image(image)

    def __reduce__(self) -> tuple[Any, ...]:
        return Prediction, (list(self),)

    def _repr_jpeg_(self) -> bytes | None:
        """Return the annotated image for IPython, or None (text only) if the image is unavailable."""
        from boxscore.core.drawing import draw_detections

        try:
            if not (self._read_image and (source := self._read_image())):
                return None
            decoded = source.decode(_MAX_DISPLAY_WH)
        except (BoxscoreError, OSError):
            return None
        image, file = decoded.image, io.BytesIO()
        image.thumbnail(_MAX_DISPLAY_WH)
        draw_detections(
            image, [detection._asdict() for detection in self], image.width / decoded.metadata.width
        )
        image.save(file, "JPEG", quality=90, subsampling="4:4:4")
        return file.getvalue()
