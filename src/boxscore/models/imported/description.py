"""Join an exporter's conventions and the user's flags into a `GraphSpec`."""

from typing import Any

import onnx
from onnx import TensorProto

from boxscore.errors import InputError
from boxscore.models.imported.exporters import Conventions
from boxscore.models.imported.spec import GraphSpec, ImageInput, UnsupportedGraphError
from boxscore.settings.import_model import ImportSettings
from boxscore.storage import read_file

_MAX_SIDE = 4096


def build_graph_spec(graph: onnx.GraphProto, conventions: Conventions, settings: ImportSettings) -> GraphSpec:
    """Return the spec of `graph`, in which `settings` override the exporter's `conventions`."""
    values = conventions | settings.model_dump(exclude_none=True) | _resolve_classes(settings)
    image_input = ImageInput.from_graph(graph, values.get("size_input"))
    if settings.size:
        sides = [*map(int, settings.size.split("x"))]
        values["size_wh"] = sides[0], sides[-1]
    elif None not in image_input.size_wh:
        values["size_wh"] = image_input.size_wh
    is_uint8 = image_input.element_type == TensorProto.UINT8
    spec = GraphSpec.from_values(({"pixel_range": "0-255"} if is_uint8 else {}) | values)

    if any(fixed not in (None, side) for fixed, side in zip(image_input.size_wh, spec.size_wh, strict=True)):
        raise UnsupportedGraphError(
            f"its input size is fixed, and is not --size={settings.size}. Remove --size."
        )
    if max(spec.size_wh) > _MAX_SIDE:
        raise UnsupportedGraphError(
            f"its input exceeds {_MAX_SIDE} pixels a side. Export it at a smaller size."
        )
    if is_uint8 and (spec.pixel_range, spec.mean, spec.std) != ("0-255", (0, 0, 0), (1, 1, 1)):
        raise UnsupportedGraphError(
            "its input is uint8, which cannot be normalized. Use only --pixel-range 0-255."
        )
    if not any(name.strip() for name in spec.class_names.values()):
        raise UnsupportedGraphError("it has no class with a name. Specify their names with --classes.")
    return spec


def _resolve_classes(settings: ImportSettings) -> dict[str, Any]:
    """Return the class fields of `GraphSpec` that `settings` specify."""
    if (names := settings.classes) is None:
        if settings.first_class_id is not None:
            raise InputError(
                f"first_class_id={settings.first_class_id} has no effect without --classes. Remove it."
            )
        return {}
    if isinstance(names, str):
        names = _read_class_file(names) if names.lower().endswith(".txt") else names.split(",")
    first_id = settings.first_class_id or 0
    id_count = first_id + len(names)
    return {
        "class_names": {index: name for index, name in enumerate(names, first_id) if name.strip()},
        # DETR and RF-DETR have one id without a name. Only `first_class_id` can show that it is the last.
        "class_id_counts": (id_count,) if settings.first_class_id is None else (id_count, id_count + 1),
    }


def _read_class_file(location: str) -> list[str]:
    try:
        return read_file(location).decode("utf-8-sig").rstrip().splitlines()
    except (FileNotFoundError, IsADirectoryError, UnicodeDecodeError):
        raise InputError(
            f"classes={location!r} is not a UTF-8 text file. Specify a file with one class name on each line."
        ) from None
