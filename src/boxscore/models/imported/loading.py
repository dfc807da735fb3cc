"""Read an ONNX file together with its external data, which must be inside the file's directory."""

import os
from collections.abc import Iterator
from functools import cache
from pathlib import Path, PurePosixPath

import onnx
from google.protobuf.message import DecodeError, Message

from boxscore.errors import InputError
from boxscore.storage import Directory

MAX_GRAPH_BYTES = 2_000_000_000  # a protobuf message must be smaller than 2 GiB


def load_graph(location: str) -> onnx.ModelProto:
    """Return the model at the path or URL `location`, with all tensors inline so that it reads no file."""
    parent, _, file_name = Directory(location).url.rpartition("/")
    directory = Directory(parent or "/")
    try:
        data = _read_regular_file(directory, file_name)
        model = onnx.load_from_string(data)
    except FileNotFoundError:
        raise InputError(f"{location} is not a file. Specify an ONNX file.") from None
    except DecodeError:
        model = onnx.ModelProto()
    if not (model.graph.output and model.opset_import):
        raise InputError(
            f"{location} is not a complete ONNX model. Export the detector to ONNX with its own tool."
        )
    _inline_external_data(model, directory, location, MAX_GRAPH_BYTES - len(data))
    return model


def iter_messages[T: Message](parent: Message, message_type: type[T]) -> Iterator[T]:
    """Yield every `message_type` below `parent`, including those in attributes, subgraphs and functions."""
    for field, value in parent.ListFields():
        if field.message_type:
            for child in [value] if isinstance(value, Message) else value:
                if isinstance(child, message_type):
                    yield child
                if not isinstance(child, onnx.TensorProto):  # listing its fields would copy its data
                    yield from iter_messages(child, message_type)


def _inline_external_data(
    model: onnx.ModelProto, directory: Directory, location: str, byte_limit: int
) -> None:
    @cache
    def read_data_file(key: str) -> bytes:
        if not _is_inside(directory, key):
            raise InputError(
                f"{location} refers to the external data {key!r}, which is outside its directory. "
                "Replace any symbolic link with a copy, or export the graph again."
            )
        try:
            return _read_regular_file(directory, key)
        except FileNotFoundError:
            raise InputError(
                f"{location} needs the external data file {key!r}. Copy that file into {directory}."
            ) from None

    for tensor in iter_messages(model, onnx.TensorProto):
        if tensor.data_location != onnx.TensorProto.EXTERNAL:
            continue
        entries = {entry.key: entry.value for entry in tensor.external_data}
        data = read_data_file(key := entries.get("location", ""))
        try:
            start = int(entries.get("offset", 0))
            stop = start + int(entries.get("length", len(data) - start))
        except ValueError:
            start = stop = -1
        if not 0 <= start <= stop <= len(data):
            raise InputError(
                f"The tensor {tensor.name!r} of {location} is not within the {len(data):,} bytes of {key!r}. "
                "Copy that file again."
            )
        if (byte_limit := byte_limit - (stop - start)) < 0:
            raise _build_size_error(location)
        tensor.raw_data, tensor.data_location = data[start:stop], onnx.TensorProto.DEFAULT
        del tensor.external_data[:]


def _is_inside(directory: Directory, key: str) -> bool:
    path = PurePosixPath(key.replace("\\", "/"))
    if path.is_absolute() or ".." in path.parts or "\0" in key:
        return False
    root = Path(os.path.realpath(directory.url))
    return not directory.is_local or Path(os.path.realpath(root / key)).is_relative_to(root)


def _read_regular_file(directory: Directory, key: str) -> bytes:
    """Raise `FileNotFoundError` also for a directory, a pipe or a device."""
    if directory.is_local:
        if not os.path.isfile(path := directory.get_uri(key)):
            raise FileNotFoundError(path)
        if os.path.getsize(path) > MAX_GRAPH_BYTES:
            raise _build_size_error(path)
    return directory.read(key)


def _build_size_error(location: str) -> InputError:
    return InputError(
        f"{location} exceeds the limit of {MAX_GRAPH_BYTES / 1e9:g} GB for a graph with its weights. "
        "Export a smaller model, or use half precision."
    )
