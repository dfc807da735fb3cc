"""The images that `Model.predict` accepts: paths, URLs, bytes, PIL images and arrays."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
from PIL import Image

from boxscore.core.images import DecodedImage, UnreadableImageError, convert_pil_image, decode_image
from boxscore.core.samples import ValueRange, scale_to_8_bit, select_visible_bands
from boxscore.errors import InputError
from boxscore.storage import Directory, read_file

AnyImage = str | os.PathLike[str] | bytes | Image.Image | np.ndarray


@dataclass(frozen=True)
class InputImage:
    content: bytes | DecodedImage
    value_range: ValueRange | None
    location: str | None = None
    """The path or URL from which `content` was read."""

    @property
    def name(self) -> str:
        return self.location or (
            "the given bytes" if isinstance(self.content, bytes) else "an in-memory image"
        )

    @property
    def byte_count(self) -> int:
        return len(self.content) if isinstance(self.content, bytes) else self.content.pixels.nbytes

    def decode(self, min_size_wh: tuple[int, int] | None) -> DecodedImage:
        """Return the pixels, which `decode_image` may downscale as far as `min_size_wh`."""
        if isinstance(self.content, DecodedImage):
            return self.content
        try:
            return decode_image(self.content, min_size_wh, self.value_range)
        except UnreadableImageError as error:
            raise _build_input_error(self.name, error) from None


def create_image_reader(
    image: AnyImage, value_range: ValueRange | None, open_directory: Callable[[str], Directory] = Directory
) -> Callable[[], InputImage]:
    """Return a function that reads `image`. Pixels are copied now, since a video may reuse their buffer."""
    if isinstance(image, bytes):
        return partial(InputImage, image, value_range)
    if isinstance(image, np.ndarray):
        image = _convert_array_to_pil(image, value_range)
    if isinstance(image, Image.Image):  # a reduced decode would modify the caller's object
        return partial(InputImage, convert_pil_image(image, value_range), value_range)
    return partial(_read_image_file, os.fspath(image), value_range, open_directory)


def _convert_array_to_pil(pixels: np.ndarray, value_range: ValueRange | None) -> Image.Image:
    if value_range and pixels.size and pixels.ndim in (2, 3) and pixels.dtype.kind in "uif":
        pixels = scale_to_8_bit(select_visible_bands(np.atleast_3d(pixels)), value_range)
    has_image_shape = pixels.size and pixels.ndim >= 2 and pixels.shape[2:] in ((), (3,), (4,))
    if pixels.dtype != np.uint8 or not has_image_shape:
        raise InputError(
            f"Cannot score a {pixels.dtype} array of shape {pixels.shape}. Pass uint8 RGB (H, W, 3)."
        )
    return Image.fromarray(pixels)


def _read_image_file(
    location: str, value_range: ValueRange | None, open_directory: Callable[[str], Directory]
) -> InputImage:
    try:
        return InputImage(read_file(location, open_directory), value_range, location)
    except (FileNotFoundError, IsADirectoryError) as error:
        raise _build_input_error(location, error) from None


def _build_input_error(name: str, error: Exception) -> InputError:
    return InputError(f"Cannot score {name}: {error}. Pass an image file.")
