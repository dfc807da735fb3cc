"""Decode JSON and XML annotation files.

XML entities are never expanded: defusedxml parses every file that could declare one. The other files use
the standard library's C parser, which reads a Pascal VOC file in about half the CPU time (0.30 s against
0.56 s for the 3,671 files of Oxford-IIIT Pet).
"""

import codecs
import re
from collections.abc import Iterator
from contextlib import suppress
from types import GenericAlias
from typing import Any
from xml.etree import ElementTree

import defusedxml.ElementTree
import msgspec

from boxscore.datasets.annotations.records import UnreadableLabelsError
from boxscore.datasets.listing.files import File
from boxscore.errors import InputError

_NON_FINITE_NUMBER = re.compile(rb"(?<=[\[,:\s])(NaN|-?Infinity)(?=\s*[,\]}])")
_OBJECT_BOUNDARY = re.compile(rb"\}\s*(,)\s*\{")
_CHUNK_BYTES = 4 << 20


def decode_json[Schema](file: File, schema: type[Schema], format_name: str) -> Schema:
    """Decode the fields of `file` that `schema` declares.

    Accept numbers as strings, and 0 and 1 as booleans. Decode Python's non-standard NaN and Infinity as null.
    """
    data = file.data.removeprefix(codecs.BOM_UTF8)
    decoder = msgspec.json.Decoder(schema, strict=False)
    try:
        with suppress(msgspec.DecodeError):  # searching every file for NaN would take longer than decoding it
            return decoder.decode(data)
        return decoder.decode(_NON_FINITE_NUMBER.sub(b"null", data))
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise _build_json_error(file, format_name, str(error)) from None


def iter_json_chunks[Item](
    file: File, array: msgspec.Raw, item_type: type[Item], format_name: str, field: str
) -> Iterator[list[Item]]:
    """Decode `array`, the top-level `field` of `file`, as lists of a few megabytes each."""
    list_type: Any = GenericAlias(list, item_type)
    decoder = msgspec.json.Decoder(list_type, strict=False)
    data, start, chunk_bytes, item_count = memoryview(array), 0, _CHUNK_BYTES, 0
    while start < len(data):
        boundary = _OBJECT_BOUNDARY.search(data, start + chunk_bytes)
        end = boundary.start(1) if boundary else len(data)
        try:
            items = decoder.decode(
                b"".join([b"[" if start else b"", data[start:end], b"]" if boundary else b""])
            )
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            if boundary and type(error) is msgspec.DecodeError:  # the boundary is inside an item
                chunk_bytes *= 2
                continue
            reason, _, path = str(error).partition(" - at `$[")
            index, _, rest = path.partition("]")
            location = f"[{item_count + int(index)}]{rest}" if path else "`"
            raise _build_json_error(file, format_name, f"{reason} - at `$.{field}{location}") from None
        start, chunk_bytes, item_count = end + 1, _CHUNK_BYTES, item_count + len(items)
        yield items


def _build_json_error(file: File, format_name: str, reason: str) -> InputError:
    return InputError(
        f"{file} is not valid {format_name} JSON in UTF-8: {reason}. "
        "Export it again, or select other labels with --annotations or --format."
    )


def parse_xml(data: bytes) -> ElementTree.Element:
    """Return the root element, with lower-case tags and no namespaces. Reject entity declarations."""
    # An entity declaration contains the byte "!" in every encoding that expat supports.
    parse = defusedxml.ElementTree.fromstring if b"!" in data else ElementTree.fromstring
    try:
        root = parse(data.lstrip(b" \t\r\n"))
    except defusedxml.DefusedXmlException:
        raise UnreadableLabelsError("it declares XML entities, which are never expanded") from None
    except (LookupError, ValueError) as error:  # expat supports few multi-byte encodings
        raise UnreadableLabelsError(f"its encoding is not supported ({error}); save it as UTF-8") from None
    except ElementTree.ParseError as error:
        raise UnreadableLabelsError(
            f"it is not valid XML in UTF-8 or its declared encoding ({error})"
        ) from None
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2].lower()
    return root
