"""Draw the default sprites: two similar figures that differ in hat, stripe direction and raised hand."""

from PIL import Image, ImageDraw

_SIZE_WH = (60, 100)
_SUPERSAMPLING = 4
_RED, _WHITE, _BLUE, _SKIN, _DARK = "#d62f2f", "#f7f3ea", "#2f5fb3", "#f0c39b", "#2b2320"


def draw_default_sprites() -> dict[str, Image.Image]:
    return {"scout": _draw_figure(is_scout=True), "sailor": _draw_figure(is_scout=False)}


def _draw_figure(*, is_scout: bool) -> Image.Image:
    """Draw a 60×100 RGBA figure that touches all four edges."""
    canvas = Image.new("RGBA", (_SIZE_WH[0] * _SUPERSAMPLING, _SIZE_WH[1] * _SUPERSAMPLING))
    draw = ImageDraw.Draw(canvas)

    def scale_coordinates(*coordinates: float) -> list[float]:
        return [value * _SUPERSAMPLING for value in coordinates]

    def draw_rounded_box(box: list[float], fill: str, radius: float) -> None:
        draw.rounded_rectangle(box, radius * _SUPERSAMPLING, fill, _DARK, _SUPERSAMPLING)

    for shoulder, hand in ((19, 5), (41, 55)):
        height = 24 if (hand > 30) == is_scout else 60
        draw.line(scale_coordinates(shoulder, 41, hand, height), _DARK, 8 * _SUPERSAMPLING)
        draw.line(scale_coordinates(shoulder, 41, hand, height), _RED, 6 * _SUPERSAMPLING)
        draw_rounded_box(scale_coordinates(hand - 5, height - 5, hand + 5, height + 5), _SKIN, 4)
    for leg, shoe in ((18, 12), (31, 31)):
        draw_rounded_box(scale_coordinates(leg, 64, leg + 11, 95), _BLUE, 1)
        draw_rounded_box(scale_coordinates(shoe, 92, shoe + 17, 100), _DARK, 3)
    draw_rounded_box(scale_coordinates(16, 35, 44, 68), _WHITE, 3)
    for step in range(3):
        horizontal, vertical = (
            scale_coordinates(17, 39 + 10 * step, 43, 44 + 10 * step),
            scale_coordinates(19 + 9 * step, 36, 23 + 9 * step, 67),
        )
        draw.rectangle(vertical if is_scout else horizontal, _RED)
    draw_rounded_box(scale_coordinates(18, 11, 42, 36), _SKIN, 11)
    for eye in (25, 35):
        draw.ellipse(scale_coordinates(eye - 1.5, 21, eye + 1.5, 24), _DARK)
    draw.arc(scale_coordinates(25, 24, 35, 32), 20, 160, _DARK, _SUPERSAMPLING)
    if is_scout:
        draw_rounded_box(scale_coordinates(21, 0, 39, 14), _RED, 4)
        draw_rounded_box(scale_coordinates(12, 12, 48, 17), _RED, 2)
    else:
        draw_rounded_box(scale_coordinates(15, 0, 45, 11), _WHITE, 4)
        draw_rounded_box(scale_coordinates(19, 10, 41, 17), _BLUE, 1)
    return canvas.resize(_SIZE_WH, Image.Resampling.BOX)
