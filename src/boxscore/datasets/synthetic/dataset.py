"""Generate the files of a synthetic dataset: `images/INDEX.jpg` and Pascal VOC `annotations/INDEX.xml`."""

import io
import random
from pathlib import PurePosixPath
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from PIL import Image, ImageOps

from boxscore.core.boxes import CORNERS
from boxscore.core.images import (
    UnreadableImageError,
    compute_content_hash,
    decode_image,
    open_image,
)
from boxscore.datasets.listing.archive import open_dataset_root
from boxscore.datasets.listing.scan import list_input
from boxscore.datasets.synthetic.scenes import (
    SCALE_RANGE,
    Pasted,
    compute_sprite_wh,
    crop_scene,
    draw_scene,
    paste_sprites,
    trim_sprite,
)
from boxscore.datasets.synthetic.sprites import draw_default_sprites
from boxscore.errors import InputError
from boxscore.settings.synth import SynthSettings
from boxscore.storage import Directory

_MAX_SPRITE_WH = (160, 160)


class SceneGenerator:
    """Generates each image from its index alone, so worker counts and restarts do not affect it."""

    def __init__(self, settings: SynthSettings) -> None:
        self._settings, self._scene_wh = settings, (settings.width, settings.height)
        self.sprites = (
            _read_sprites(open_dataset_root(settings.sprites)) if settings.sprites else draw_default_sprites()
        )
        _require_sprites_fit(self.sprites, settings)
        self._background_directory = open_dataset_root(settings.backgrounds) if settings.backgrounds else None
        self._backgrounds = (
            _list_images(self._background_directory, "--backgrounds") if self._background_directory else []
        )

    @property
    def recipe(self) -> dict[str, object]:
        """The settings and input hashes that determine the images."""
        return {
            **self._settings.model_dump(include={"seed", "objects"}),
            **self._settings.model_dump(
                include={"vary_size", "scenes", "width", "height", "object_size"}, exclude_defaults=True
            ),
            "sprites": {
                name: compute_content_hash(sprite.tobytes()) for name, sprite in self.sprites.items()
            },
            "backgrounds": compute_content_hash(repr(self._backgrounds).encode())
            if self._backgrounds
            else None,
        }

    def generate_files(self, image_index: int) -> dict[str, bytes]:
        seed, scenes = self._settings.seed, self._settings.scenes
        rng = random.Random(f"{seed}/{image_index}")
        scene = self._create_background(
            random.Random(f"{seed}/scene/{image_index % scenes}") if scenes else rng
        )
        object_count = rng.randint(1, self._settings.objects)
        pasted = paste_sprites(
            scene,
            self.sprites,
            object_count,
            rng,
            vary_size=self._settings.vary_size,
            object_size=self._settings.object_size,
        )
        jpeg = io.BytesIO()
        scene.save(jpeg, "JPEG", quality=90)
        image, annotation = get_file_keys(image_index)
        return {
            annotation: _serialize_voc(PurePosixPath(image).name, scene.size, pasted),
            image: jpeg.getvalue(),
        }

    def _create_background(self, rng: random.Random) -> Image.Image:
        if not self._background_directory:
            return draw_scene(self._scene_wh, rng)
        key, _ = rng.choice(self._backgrounds)
        try:
            min_size_wh = (2 * self._settings.width, 2 * self._settings.height)
            photo = decode_image(self._background_directory.read(key), min_size_wh).image
            return crop_scene(photo, self._scene_wh, rng)
        except (UnreadableImageError, OSError) as error:
            raise InputError(
                f"Cannot use {self._background_directory.get_uri(key)}: {error}. Remove it."
            ) from None


def get_file_keys(image_index: int) -> tuple[str, str]:
    return f"images/{image_index:06d}.jpg", f"annotations/{image_index:06d}.xml"


def _list_images(directory: Directory, flag: str) -> list[tuple[str, int]]:
    """Return the key and size in bytes of each image in `directory`, the value of `flag`."""
    images = list_input(directory).images.read_all()
    if not len(images):
        raise InputError(
            f"{flag} {directory} is not a directory of images. Correct the path, or omit the flag."
        )
    return [*zip(images["path"].to_pylist(), images["size"].to_pylist(), strict=True)]


def _read_sprites(directory: Directory) -> dict[str, Image.Image]:
    sprites = {}
    for key, _ in _list_images(directory, "--sprites"):
        name = PurePosixPath(key).stem
        try:
            sprite = trim_sprite(ImageOps.exif_transpose(open_image(directory.read(key))).convert("RGBA"))
        except (UnreadableImageError, OSError) as error:
            raise InputError(f"Cannot use {directory.get_uri(key)}: {error}. Remove it.") from None
        if name in sprites or not sprite.width:
            reason = (
                f"another file has the class name {name}" if name in sprites else "it is fully transparent"
            )
            raise InputError(f"Cannot use {directory.get_uri(key)}: {reason}. Remove it.")
        sprite.thumbnail(_MAX_SPRITE_WH)
        sprites[name] = sprite
    return sprites


def _require_sprites_fit(sprites: dict[str, Image.Image], settings: SynthSettings) -> None:
    for name, sprite in sprites.items():
        width, height = compute_sprite_wh(
            sprite, settings.object_size, SCALE_RANGE[1] if settings.vary_size else 1
        )
        if width > settings.width or height > settings.height:
            raise InputError(
                f"The sprite {name} is up to {width}×{height} pixels, and does not fit in an image of "
                f"{settings.width}×{settings.height}. Increase --width and --height, or lower --object-size."
            )


def _serialize_voc(filename: str, scene_wh: tuple[int, int], pasted: list[Pasted]) -> bytes:
    def add_children(parent: Element, **values: object) -> Element:
        for tag, value in values.items():
            SubElement(parent, tag).text = str(value)
        return parent

    root = add_children(Element("annotation"), filename=filename)
    add_children(SubElement(root, "size"), width=scene_wh[0], height=scene_wh[1], depth=3)
    for label, (left, top, right, bottom) in pasted:
        box = SubElement(add_children(SubElement(root, "object"), name=label, difficult=0), "bndbox")
        add_children(
            box, **dict(zip(CORNERS, (left + 1, top + 1, right, bottom), strict=True))
        )  # VOC counts from 1
    indent(root)
    return tostring(root, "utf-8")
