"""Convert nested records, from JSON Lines, Parquet or JSON in CSV cells, to a table with one row per box."""

import ast
import io
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import msgspec
import pyarrow as pa

from boxscore.artifacts.schemas import Problem
from boxscore.datasets.listing.embedded import find_image_column, list_image_names, open_parquet
from boxscore.datasets.listing.files import File

Record = dict[str, Any]
"""A row whose nested fields have dotted names, such as `objects.bbox`."""


def flatten_record(value: Any, name: str = "") -> Record:
    """Return the leaves of `value` by dotted name. A list of objects becomes one list per field."""
    if isinstance(value, dict):
        children = (flatten_record(child, f"{name}.{key}" if name else key) for key, child in value.items())
        return {key: leaf for child in children for key, leaf in child.items()}
    if value and isinstance(value, list) and isinstance(value[0], dict):
        elements = [flatten_record(element, name) for element in value]
        return {key: [element.get(key) for element in elements] for key in list_field_names(elements)}
    return {name: value}


def list_field_names(records: list[Record]) -> list[str]:
    """Return the names in `records`. The most nested are first, so `objects.width` is the box's width."""
    return sorted({name: None for record in records for name in record}, key=lambda name: -name.count("."))


def decode_cell(cell: str) -> Any:
    """Decode a cell that contains JSON, or the Python literal that pandas writes. Return others unchanged."""
    if cell.startswith(("[", "{")):
        with suppress(msgspec.DecodeError, RecursionError):
            return msgspec.json.decode(cell)
        with suppress(ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
            return ast.literal_eval(cell)
    return cell


def decode_lines(text: str) -> tuple[list[Record], list[str]]:
    """Return the records in the JSON Lines `text`, and the lines that are not JSON objects."""
    records, invalid_lines = [], []
    for line in filter(str.strip, io.StringIO(text, newline=None)):
        try:
            records.append(flatten_record(msgspec.json.decode(line, type=dict)))
        except (msgspec.DecodeError, RecursionError):
            invalid_lines.append(line.strip())
    return records, invalid_lines


def read_parquet_names(file: File) -> list[str]:
    """Return the dotted names of the fields of `file`, from its footer."""
    with open_parquet(file.directory, file.key) as parquet:
        image_column = find_image_column(parquet)
        names = [name for field in parquet.schema_arrow for name in _iter_leaf_names(field.name, field.type)]
    return ["image", *names] if image_column else names


def read_parquet_records(file: File) -> tuple[list[Record], str | None]:
    """Return the records of `file` with class names for `ClassLabel` ids, and its image column, if any."""
    with open_parquet(file.directory, file.key) as parquet:
        schema, image_column = parquet.schema_arrow, find_image_column(parquet)
        table = parquet.read([field.name for field in schema if "binary" not in str(field.type)])
        image_names = list_image_names(parquet, file.key, image_column) if image_column else []
    if image_column:
        table = table.append_column(image_column, pa.array(image_names, pa.string()))
    records = [*map(flatten_record, table.to_pylist())]
    metadata = flatten_record(decode_cell((schema.metadata or {}).get(b"huggingface", b"{}").decode()))
    for key, class_names in metadata.items():
        if key.startswith("info.features.") and key.endswith(".names"):
            name = key.removeprefix("info.features.").removesuffix(".names").replace(".feature", "")
            # A list of structs is written as a list with one element.
            names_by_id = dict(enumerate(class_names[0] if _is_nested(class_names) else class_names))
            for record in records:
                if isinstance(ids := record.get(name), list):
                    record[name] = [names_by_id.get(class_id, class_id) for class_id in ids]
                elif ids is not None:
                    record[name] = names_by_id.get(ids, ids)
    return records, image_column


def explode_records(
    file: File, records: list[Record], header: list[str], box_names: list[str]
) -> tuple[pa.Table, list[Problem]]:
    """Return the string cells of `header` with one row per box, and the problems.

    A record with an empty list of boxes gets one row without a box. One with a null list is omitted.
    """
    box_name, rows, problems = box_names[0], [], []
    parent = box_name.rpartition(".")[0]

    def is_box_list(value: Any) -> bool:
        return isinstance(value, list) and (len(box_names) > 1 or not value or _is_nested(value))

    has_box_lists = any(is_box_list(record.get(box_name)) for record in records)
    for number, record in enumerate(records, 1):
        boxes = [] if record.get(box_name.partition(".")[0]) == [] else record.get(box_name)
        values = [record.get(name) for name in header]
        if not is_box_list(boxes):
            if not has_box_lists or boxes not in (None, ""):
                rows.append(values)
            continue
        box_count = len(boxes or ())
        for name, value in zip(header, values, strict=True):
            if name.rpartition(".")[0] == parent and isinstance(value, list) and 0 < len(value) != box_count:
                detail = (
                    f"record {number} has {box_count} boxes in {box_name} and {len(value)} values in {name}"
                )
                problems.append(Problem(file.key, "unreadable_row", "skipped", detail))
                break
        else:
            rows += [
                [_get_element(value, index, box_count) for value in values] for index in range(box_count or 1)
            ]
    columns = [
        pa.array([_format_cell(row[index], name in box_names) for row in rows], pa.string())
        for index, name in enumerate(header)
    ]
    return pa.table(columns, names=header), problems


def _is_nested(values: list[Any]) -> bool:
    return any(isinstance(value, list) for value in values)


def _get_element(value: Any, index: int, box_count: int) -> Any:
    if not isinstance(value, list):
        return value
    return value[index] if len(value) == box_count > 0 else None


def _format_cell(value: Any, is_box: bool) -> str:
    return "" if value is None or (isinstance(value, list) and not is_box) else str(value).strip()


def _iter_leaf_names(name: str, data_type: pa.DataType) -> Iterator[str]:
    if pa.types.is_struct(data_type):
        for field in data_type:
            yield from _iter_leaf_names(f"{name}.{field.name}", field.type)
    elif data_type.num_fields:
        yield from _iter_leaf_names(name, data_type.field(0).type)
    else:
        yield name
