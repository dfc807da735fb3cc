"""The settings of `boxscore synth`."""

from pydantic import Field

from boxscore.settings.base import Location, Settings


class SynthSettings(Settings):
    out: Location
    """The output directory for the dataset."""
    count: int = Field(1000, ge=1)
    """The number of images to generate."""
    objects: int = Field(1, ge=1, le=100)
    """The maximum number of objects per image. Each image has at least one."""
    width: int = Field(500, ge=32, le=8000)
    """The width of each image in pixels."""
    height: int = Field(350, ge=32, le=8000)
    """The height of each image in pixels."""
    object_size: int | None = Field(None, ge=4)
    """An object's size in pixels, as the square root of its box's area. Default: the sprite's own size."""
    sprites: Location | None = None
    """A directory of object images with transparent backgrounds, one per class. Default: two built-in
    characters that look similar.
    """
    backgrounds: Location | None = None
    """A directory of background images. Default: generated backgrounds."""
    vary_size: bool = True
    """Scale each object by a random factor from 0.8 to 1.4."""
    scenes: int | None = Field(None, ge=1)
    """The number of distinct backgrounds. Default: one per image."""
    seed: int = Field(0, ge=0)
    """The random seed. The same seed generates the same dataset."""
