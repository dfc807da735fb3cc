"""A proxy that delays every request to an S3 server, at little cost to the cores that it shares.

It caches the response for each image and replays it after the same delay. A second pass therefore
measures a client whose server runs on other machines, as with AWS.
"""

import asyncio
import multiprocessing
import re
import socket
from contextlib import contextmanager
from urllib.parse import urlsplit

_REQUEST = re.compile(rb"(GET|PUT|HEAD|POST|DELETE) (/\S*) HTTP/1\.1\r\n")


class _ResponseCache:
    def __init__(self):
        self._by_path, self._bodies = {}, {}

    def get_response(self, path):
        return self._by_path.get(path)

    def store_if_complete(self, path, response):
        head, _, body = response.partition(b"\r\n\r\n")
        if head.startswith(b"HTTP/1.1 200") and b"Content-Length: %d\r\n" % len(body) in head + b"\r\n":
            self._by_path[path] = head + b"\r\n\r\n", self._bodies.setdefault(body, body)


class _UpstreamProtocol(asyncio.Protocol):
    def __init__(self, data_received, closed):
        self.data_received, self.connection_lost = data_received, lambda error: closed()


class _Connection(asyncio.Protocol):
    def __init__(self, port, delay_seconds, responses):
        self._port, self._delay_seconds, self._responses = port, delay_seconds, responses
        self._image, self._response, self._delayed_chunks = None, b"", []

    def connection_made(self, transport):
        self._client, self._loop = transport, asyncio.get_running_loop()
        transport.pause_reading()
        self._connecting = self._loop.create_task(self._connect_upstream())

    async def _connect_upstream(self):
        protocol = _UpstreamProtocol(self._handle_response, self._client.close)
        self._server, _ = await self._loop.create_connection(lambda: protocol, "127.0.0.1", self._port)
        self._client.resume_reading()

    def data_received(self, data):
        if self._delayed_chunks:  # the rest of a request that is still waiting
            self._delayed_chunks.append(data)
        elif request := _REQUEST.match(data):
            self._image = request[2] if request[1] == b"GET" and request[2].endswith(b".jpg") else None
            self._response, self._delayed_chunks = b"", [data]
            self._loop.call_later(self._delay_seconds, self._forward_request)
        else:
            self._server.write(data)

    def _forward_request(self):
        chunks, self._delayed_chunks = self._delayed_chunks, []
        if cached_response := self._responses.get_response(self._image):
            self._client.writelines(cached_response)
        else:
            self._server.writelines(chunks)

    def _handle_response(self, data):
        self._client.write(data)
        if self._image:
            self._response += data
            self._responses.store_if_complete(self._image, self._response)

    def connection_lost(self, error):
        self._connecting.add_done_callback(lambda _: self._server.close())


async def _serve_forever(listener, *settings):
    server = await asyncio.get_running_loop().create_server(
        lambda: _Connection(*settings), sock=listener, backlog=1024
    )
    await server.serve_forever()


def _run_proxy(*arguments):
    asyncio.run(_serve_forever(*arguments, _ResponseCache()))


@contextmanager
def start_delaying_proxy(upstream, delay_seconds):
    """Yield the proxy's endpoint."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        arguments = listener, urlsplit(upstream).port, delay_seconds
        process = multiprocessing.get_context("spawn").Process(target=_run_proxy, args=arguments)
        process.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            process.kill()
            process.join()
