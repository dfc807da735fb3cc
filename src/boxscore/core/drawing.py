"""Draw detections on an image."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

from PIL import Image, ImageDraw, ImageFont

from boxscore.core.boxes import CORNERS

BOX_COLOUR = (255, 214, 0)
_load_font = cache(ImageFont.load_default)


def draw_detections(image: Image.Image, detections: Sequence[Mapping[str, Any]], scale: float = 1) -> None:
    """Draw the box, `label` and `score` of `detections` on `image`. `scale` converts them to its pixels."""
    line_width = max(2, max(image.size) // 300)
    canvas, font = ImageDraw.Draw(image), _load_font(6 * line_width)
    for detection in reversed(detections):  # so that the highest score is on top
        box = [detection[corner] * scale for corner in CORNERS]
        canvas.rectangle(box, outline=BOX_COLOUR, width=line_width)
        caption = f" {detection['label']} {detection['score']:.2f} "
        _, _, width, height = canvas.textbbox((0, 0), caption, font)
        left, top = max(0, min(box[0], image.width - width)), max(0, box[1] - height - line_width)
        canvas.rectangle([left, top, left + width, top + height + line_width], fill=BOX_COLOUR)
        canvas.text((left, top), caption, "black", font)
