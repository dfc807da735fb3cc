"""Compose one image: draw a background, paste sprites on it, and record their boxes."""

import math
import random
from collections.abc import Mapping

import numpy as np
from PIL import Image, ImageDraw

from boxscore.core.boxes import compute_box_area, compute_intersection_area

SCALE_RANGE = (0.8, 1.4)

_PIXELS_PER_SHAPE_SET = 175_000  # a larger background has several sets, so that it is equally cluttered
_MAX_OCCLUSION = 0.15
"""The maximum fraction of a box that other boxes may cover."""
_MAX_PLACEMENT_ATTEMPTS = 40
_ALPHA_TABLE = [0] * 32 + [*range(32, 256)]
"""A lookup table that zeroes nearly transparent alpha, so that boxes fit the visible pixels."""

Colour = tuple[int, int, int]
Pasted = tuple[str, tuple[int, int, int, int]]
"""A class name and its `xyxy` box in pixels."""


def draw_scene(scene_wh: tuple[int, int], rng: random.Random) -> Image.Image:
    """Draw a colour gradient with random shapes, some striped like the default sprites as distractors."""
    scene = Image.frombytes("RGB", (4, 3), rng.randbytes(36)).resize(scene_wh, Image.Resampling.BILINEAR)
    draw = ImageDraw.Draw(scene)
    palette = [_sample_colour(rng) for _ in range(rng.randint(4, 16))] + [(214, 47, 47), (247, 243, 234)]
    shape_count = round(rng.randint(30, 110) * math.prod(scene_wh) / _PIXELS_PER_SHAPE_SET)
    radii = sorted((round(4 * 25 ** rng.random()) for _ in range(shape_count)), reverse=True)
    for radius in radii:
        x, y = rng.randrange(-20, scene_wh[0]), rng.randrange(-20, scene_wh[1])
        right, bottom = x + rng.randint(3, 2 * radius), y + rng.randint(3, 2 * radius)
        fill, outline = rng.choices(palette, k=2)
        kind = rng.choice(("rectangle", "ellipse", "polygon", "line", "stripes"))
        if kind in ("polygon", "line"):
            points = [(x + rng.randint(-radius, radius), y + rng.randint(-radius, radius)) for _ in range(4)]
            draw.polygon(points, fill) if kind == "polygon" else draw.line(points, fill, rng.randint(1, 6))
        else:
            shape = draw.ellipse if kind == "ellipse" else draw.rectangle
            shape((x, y, right, bottom), fill, outline, rng.randint(0, 2))
        if kind == "stripes":
            _draw_stripes(draw, (x, y, right, bottom), outline, rng)
    return scene


def crop_scene(photo: Image.Image, scene_wh: tuple[int, int], rng: random.Random) -> Image.Image:
    """Return a random crop of `photo` resized to `scene_wh`."""
    scale = min(photo.width / scene_wh[0], photo.height / scene_wh[1]) * rng.uniform(0.6, 0.999)
    width, height = scene_wh[0] * scale, scene_wh[1] * scale
    left, top = rng.uniform(0, photo.width - width), rng.uniform(0, photo.height - height)
    return photo.resize(scene_wh, Image.Resampling.BILINEAR, (left, top, left + width, top + height))


def trim_sprite(sprite: Image.Image) -> Image.Image:
    """Crop the transparent margin of an RGBA `sprite`. The result is empty if it is fully transparent."""
    alpha = sprite.getchannel("A").point(_ALPHA_TABLE)
    trimmed = sprite.copy()
    trimmed.putalpha(alpha)
    return trimmed.crop(alpha.getbbox() or (0, 0, 0, 0))


def paste_sprites(
    scene: Image.Image,
    sprites: Mapping[str, Image.Image],
    count: int,
    rng: random.Random,
    *,
    vary_size: bool,
    object_size: int | None,
) -> list[Pasted]:
    """Paste up to `count` sprites on `scene`, skipping those that do not fit, and return their boxes."""
    pasted: list[Pasted] = []
    for label in rng.choices(sorted(sprites), k=count):
        size_wh = compute_sprite_wh(
            sprites[label], object_size, rng.uniform(*SCALE_RANGE) if vary_size else 1
        )
        sprite = trim_sprite(sprites[label].resize(size_wh, Image.Resampling.BILINEAR))
        if box := _sample_free_box(sprite.size, scene.size, [box for _, box in pasted], rng):
            scene.paste(sprite, box, sprite)
            pasted.append((label, box))
    return pasted


def _sample_colour(rng: random.Random) -> Colour:
    return rng.randrange(256), rng.randrange(256), rng.randrange(256)


def _draw_stripes(
    draw: ImageDraw.ImageDraw, box: tuple[int, int, int, int], colour: Colour, rng: random.Random
) -> None:
    left, top, right, bottom = box
    width = rng.randint(3, 8)
    if rng.random() < 0.5:
        for x in range(left, right - width, 2 * width):
            draw.rectangle((x, top, x + width, bottom), colour)
    else:
        for y in range(top, bottom - width, 2 * width):
            draw.rectangle((left, y, right, y + width), colour)


def compute_sprite_wh(sprite: Image.Image, object_size: int | None, scale: float) -> tuple[int, int]:
    """Return `scale` times the size of `sprite`, or of a copy whose area is `object_size` squared."""
    scale *= object_size / math.sqrt(sprite.width * sprite.height) if object_size else 1
    return max(1, round(sprite.width * scale)), max(1, round(sprite.height * scale))


def _sample_free_box(
    size_wh: tuple[int, int],
    scene_wh: tuple[int, int],
    existing_boxes: list[tuple[int, int, int, int]],
    rng: random.Random,
) -> tuple[int, int, int, int] | None:
    width, height = size_wh
    for _ in range(_MAX_PLACEMENT_ATTEMPTS if width and height else 0):
        left, top = rng.randint(0, scene_wh[0] - width), rng.randint(0, scene_wh[1] - height)
        box = left, top, left + width, top + height
        boxes = np.array([*existing_boxes, box])
        areas = compute_box_area(boxes)
        overlap_areas = compute_intersection_area(boxes[:, None], boxes).sum(axis=1) - areas
        if (overlap_areas <= _MAX_OCCLUSION * areas).all():
            return box
    return None
