"""A mock S3 server that computes the keys of a dataset of any size, and serves a few images under them.

    with start_generated_s3(GeneratedDataset(1_000_000, load_samples("pets"))) as server:
        os.environ.update(server.environment)
        boxscore.inspect(server.url)

It supports ListObjectsV2, GET with ranges, HEAD and DELETE, and checks no signature.
"""

import asyncio
import json
import multiprocessing
import socket
from bisect import bisect_left, bisect_right
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from http import HTTPStatus
from http.client import HTTPConnection
from pathlib import Path
from typing import NamedTuple
from urllib.parse import parse_qsl, unquote, urlsplit
from xml.etree import ElementTree

from support.blocks import build_voc_xml, encode_test_image, generate_box
from support.s3 import S3Server

BUCKET = "generated"
_SPLITS = ("test", "train", "val")  # in key order
_IMAGES_PER_DIRECTORY = _MAX_HOLDOUT_IMAGES = _MAX_KEYS_PER_PAGE = 1000
_TABLE_KEY = "annotations.csv"
_JPEG_COMMENT = b"\xff\xfe\x00\x0a%08d"  # the marker, the length and the image's index
_CORNERS = ("xmin", "ymin", "xmax", "ymax")


class Sample(NamedTuple):
    jpeg: bytes
    box_xyxy: tuple[int, ...]
    label: str


def load_samples(directory=None, count=12):
    """Return `count` JPEG images of the Pascal VOC dataset in `directory`, or drawn rectangles without it."""
    if directory is None:
        boxes = map(generate_box, range(count))
        return [Sample(encode_test_image(box, format="JPEG"), box, "red") for box in boxes]
    images = {path.stem: path for path in Path(directory).rglob("*.jpg")}
    annotations = sorted(path for path in Path(directory).rglob("*.xml") if path.stem in images)
    samples = []
    for path in annotations[:: len(annotations) // count][:count]:
        element = ElementTree.parse(path).find("object")
        box = tuple(int(element.findtext(f"bndbox/{corner}")) for corner in _CORNERS)
        samples.append(Sample(images[path.stem].read_bytes(), box, element.findtext("name")))
    return samples


class GeneratedDataset:
    """The sorted sequence of keys, such as `train/00001/00001234.jpg`, and their contents.

    `labels` is "csv" for one table, "voc" for one XML file per image, or None. Each image has unique bytes,
    and each split has its own third of `samples`, so that boxscore finds no duplicates across splits.
    """

    def __init__(self, image_count, samples, labels="csv"):
        assert len(samples) % len(_SPLITS) == 0
        self.image_count, self._samples = image_count, samples
        self._table_keys = [_TABLE_KEY] if labels == "csv" else []
        self._extensions = ("jpg", "xml") if labels == "voc" else ("jpg",)
        holdout_count = min(image_count // 10, _MAX_HOLDOUT_IMAGES)
        self._split_ends = (holdout_count, image_count - holdout_count)

    def __len__(self):
        return len(self._table_keys) + self.image_count * len(self._extensions)

    def __getitem__(self, index):
        if index < len(self._table_keys):
            return self._table_keys[index]
        image_index, extension_index = divmod(index - len(self._table_keys), len(self._extensions))
        return self.get_image_key(image_index, self._extensions[extension_index])

    def __contains__(self, key):
        number, _, extension = key.rpartition("/")[2].partition(".")
        if not (number.isdecimal() and extension in self._extensions):
            return key in self._table_keys
        return int(number) < self.image_count and key == self.get_image_key(int(number), extension)

    def get_image_key(self, image_index, extension="jpg"):
        split = _SPLITS[bisect_right(self._split_ends, image_index)]
        return f"{split}/{image_index // _IMAGES_PER_DIRECTORY:05}/{image_index:08}.{extension}"

    def read(self, key):
        if key == _TABLE_KEY:
            return self._table
        sample = self._get_sample(image_index := _parse_image_index(key))
        if key.endswith(".xml"):
            return build_voc_xml(sample.box_xyxy, sample.label)
        return sample.jpeg[:2] + _JPEG_COMMENT % image_index + sample.jpeg[2:]

    def get_size(self, key):
        """Return `len(self.read(key))` without copying an image."""
        if key.endswith(".jpg"):
            return len(self._get_sample(_parse_image_index(key)).jpeg) + len(_JPEG_COMMENT % 0)
        return len(self.read(key))

    def _get_sample(self, image_index):
        split_index = bisect_right(self._split_ends, image_index)
        return self._samples[(image_index * len(_SPLITS) + split_index) % len(self._samples)]

    @cached_property
    def _table(self):
        table = bytearray(f"filename,class,{','.join(_CORNERS)}\n".encode())
        for index in range(self.image_count):
            sample = self._get_sample(index)
            fields = (self.get_image_key(index), sample.label, *map(str, sample.box_xyxy))
            table += f"{','.join(fields)}\n".encode()
        return bytes(table)


@dataclass(frozen=True)
class GeneratedS3(S3Server):
    @property
    def url(self):
        return f"s3://{BUCKET}"

    def get_read_counts(self):
        """Return the number of GET requests for images, and the number of distinct images in them."""
        return json.loads(self._send_request("GET", "?read-counts"))

    def delete_key(self, key):
        self._send_request("DELETE", key)

    def _send_request(self, method, key):
        connection = HTTPConnection(urlsplit(self.endpoint).netloc)
        connection.request(method, f"/{BUCKET}/{key}")
        return connection.getresponse().read()


@contextmanager
def start_generated_s3(dataset, host="127.0.0.1", upstream_endpoint=None):
    """Serve `dataset` from a child process. Requests for other buckets go to `upstream_endpoint`."""
    with socket.create_server((host, 0), backlog=1024) as listener:
        server = _Server(dataset, upstream_endpoint)
        process = multiprocessing.get_context("spawn").Process(
            target=server.run, args=[listener], daemon=True
        )
        process.start()
        endpoint = f"http://{host}:{listener.getsockname()[1]}"
    try:
        yield GeneratedS3(endpoint)
    finally:
        process.kill()
        process.join()


class _Server:
    """HTTP/1.1 on asyncio streams, which leaves more of the CPUs to the benchmark than a framework does."""

    def __init__(self, dataset, upstream_endpoint):
        self._dataset, self._upstream = dataset, urlsplit(upstream_endpoint or "")
        self._deleted_keys, self._read_count, self._was_read = set(), 0, bytearray(dataset.image_count)

    def run(self, listener):
        async def serve_requests():
            server = await asyncio.start_server(self._handle_connection, sock=listener, backlog=1024)
            await server.serve_forever()

        asyncio.run(serve_requests())

    async def _handle_connection(self, reader, writer):
        with suppress(asyncio.IncompleteReadError, ConnectionError):
            while True:
                head = await reader.readuntil(b"\r\n\r\n")
                method, target, header_text = head.decode().split(" ", 2)
                path, _, query = target.partition("?")
                bucket, _, key = unquote(path[1:]).partition("/")
                if bucket != BUCKET and self._upstream.port:
                    await self._forward_request(head, reader, writer)
                    break
                if bucket != BUCKET or method not in ("GET", "HEAD", "DELETE"):
                    writer.write(_format_response(method, 403, headers="Connection: close\r\n"))
                    break  # the request may have a body, which is not read
                byte_range = header_text.lower().partition("\nrange: bytes=")[2].partition("\r")[0]
                writer.write(_format_response(method, *self._build_response(method, key, query, byte_range)))
                await writer.drain()
        writer.close()

    async def _forward_request(self, head, reader, writer):
        upstream = await asyncio.open_connection(self._upstream.hostname, self._upstream.port)
        upstream_reader, upstream_writer = upstream
        upstream_writer.write(head[:-2] + b"Connection: close\r\n\r\n")  # the next request may be for BUCKET
        upload = asyncio.create_task(_copy_stream(reader, upstream_writer))
        await _copy_stream(upstream_reader, writer)
        upload.cancel()
        upstream_writer.close()

    def _build_response(self, method, key, query, byte_range):
        """Return the status, body and additional headers of the response."""
        if query == "read-counts":
            return 200, json.dumps([self._read_count, self._was_read.count(1)]).encode(), ""
        if method == "DELETE":
            self._deleted_keys.add(key)
            return 204, b"", ""
        if not key:
            return 200, self._list_page(dict(parse_qsl(query))).encode(), ""
        if key not in self._dataset or key in self._deleted_keys:
            return 404, b"<Error><Code>NoSuchKey</Code></Error>", ""
        if method == "GET" and key.endswith(".jpg"):
            self._read_count += 1
            self._was_read[_parse_image_index(key)] = 1
        body = self._dataset.read(key)
        headers = f"ETag: {_format_etag(key)}\r\nLast-Modified: Thu, 01 Jan 2026 00:00:00 GMT\r\n"
        if not byte_range:
            return 200, body, headers
        first, _, last = byte_range.partition("-")
        start = int(first) if first else max(len(body) - int(last), 0)
        part = body[start : int(last) + 1 if first and last else None]
        return 206, part, f"{headers}Content-Range: bytes {start}-{start + len(part) - 1}/{len(body)}\r\n"

    def _list_page(self, parameters):
        """Return one page of ListObjectsV2. The continuation token is the index of the next key."""
        keys, prefix, delimiter = self._dataset, parameters.get("prefix", ""), parameters.get("delimiter")
        start = max(bisect_left(keys, prefix), bisect_right(keys, parameters.get("start-after", "")))
        index, end = int(parameters.get("continuation-token", start)), _find_prefix_end(keys, prefix)
        max_keys = min(int(parameters.get("max-keys", _MAX_KEYS_PER_PAGE)), _MAX_KEYS_PER_PAGE)
        objects, prefixes = [], []
        while index < end and len(objects) + len(prefixes) < max_keys:
            key, index = keys[index], index + 1
            if delimiter and delimiter in key[len(prefix) :]:
                directory = key[: key.index(delimiter, len(prefix)) + len(delimiter)]
                prefixes.append(f"<CommonPrefixes><Prefix>{directory}</Prefix></CommonPrefixes>")
                index = _find_prefix_end(keys, directory)
            elif key not in self._deleted_keys:
                objects.append(
                    f"<Contents><Key>{key}</Key><Size>{keys.get_size(key)}</Size>"
                    f"<ETag>{_format_etag(key)}</ETag><LastModified>2026-01-01T00:00:00Z</LastModified>"
                    "</Contents>"
                )
        token = f"<NextContinuationToken>{index}</NextContinuationToken>" if index < end else ""
        return (
            f"<ListBucketResult><IsTruncated>{str(index < end).lower()}</IsTruncated>{token}"
            f"{''.join(objects)}{''.join(prefixes)}</ListBucketResult>"
        )


def _parse_image_index(key):
    return int(key[-12:-4])


def _find_prefix_end(keys, prefix):
    return bisect_left(keys, prefix + "\U0010ffff")


def _format_etag(key):
    return f'"{key.rpartition("/")[2]}"'


def _format_response(method, status, body=b"", headers=""):
    head = f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\nContent-Length: {len(body)}\r\n{headers}\r\n"
    return head.encode() + (b"" if method == "HEAD" else body)


async def _copy_stream(reader, writer):
    with suppress(ConnectionError):
        while chunk := await reader.read(1 << 18):
            writer.write(chunk)
            await writer.drain()
