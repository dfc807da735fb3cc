"""JSON serialization of Arrow arrays, one column at a time."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc


def serialize_json(values: pa.Array) -> pa.Array:
    """Return `json.dumps` of each of `values`, without a Python object for each list or struct."""
    if pa.types.is_struct(values.type):
        names = (
            f"{', ' if index else ''}{json.dumps(field.name)}: " for index, field in enumerate(values.type)
        )
        members = zip(names, map(serialize_json, values.flatten()), strict=True)
        text = pc.binary_join_element_wise("{", *(part for member in members for part in member), "}", "")
    elif pa.types.is_list(values.type):
        offsets = np.cumulative_sum(
            pc.list_value_length(values).fill_null(0).to_numpy(), include_initial=True
        )
        items = pc.binary_join(pa.ListArray.from_arrays(offsets, serialize_json(values.flatten())), ", ")
        text = pc.binary_join_element_wise("[", items, "]", "")
    else:
        encoded = values.dictionary_encode()
        lines = json.dumps(encoded.dictionary.to_pylist(), separators=("\n", ""))[1:-1].splitlines()
        text = pa.array(lines, pa.string()).take(encoded.indices)
    return pc.if_else(values.is_valid(), text, "null")
