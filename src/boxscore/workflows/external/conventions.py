"""The conventions under which a results file is interpreted."""

from typing import NamedTuple, cast

import numpy as np

from boxscore.datasets.annotations.shapes import convert_to_corners
from boxscore.settings.data import BoxFormat


class Conventions(NamedTuple):
    """The values of the `prediction_*` settings for one results file."""

    image_ids: str
    classes: str
    box_format: str
    box_units: str

    def convert_boxes(self, boxes: np.ndarray, sizes_wh: np.ndarray) -> np.ndarray:
        """Convert `boxes` (N, 4) as written to xyxy in the pixels of their images of `sizes_wh` (N, 2)."""
        corners = np.stack(convert_to_corners(boxes.T, cast(BoxFormat, self.box_format)), axis=1)
        if self.box_units == "pixels":
            return corners
        frame_wh = 1 if self.box_units == "fractions" else np.array(self.box_units.split("x"), float)
        return corners * np.tile(sizes_wh / frame_wh, 2)


def format_flag(name: str, model_name: str, value: str) -> str:
    """Return the command-line argument that sets the field `name` of `Conventions` for one model."""
    return f"--prediction-{name.replace('_', '-')} {model_name}={value}"
