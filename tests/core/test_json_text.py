import json
import math

import pyarrow as pa
import pytest

from boxscore.artifacts.schemas import OBJECTS
from boxscore.core.json_text import serialize_json

FLOATS = [0.0, -0.0, 1, 0.1, 1e-7, 1e16, 123456.789, math.nan, math.inf, None]
LABELS = ["cat", 'a "b", \\c', "line\nbreak\x1c\u2028", "猫😀", "", None]


@pytest.mark.parametrize("rows", [slice(None), slice(2, 5), slice(0, 0)])
def test_the_text_equals_that_of_json_dumps(rows):
    objects = [[{"label": label, "xmin": x, "ignore": x == 1} for x in FLOATS] for label in LABELS]
    values = [
        {"hash": str(index), "objects": value} for index, value in enumerate([[], None, *objects, [None]])
    ]
    array = pa.array([*values, None], pa.struct({"hash": pa.string(), "objects": OBJECTS}))[rows]
    assert serialize_json(array).to_pylist() == [*map(json.dumps, array.to_pylist())]
