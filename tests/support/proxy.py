"""A loopback proxy in front of the tests' storage server, which records requests and injects faults."""

import asyncio
import re
import socket
import struct
import threading
from contextlib import contextmanager, suppress
from http import HTTPStatus
from urllib.parse import urlsplit

from boxscore.storage import bucket, retries

ERROR_STATUSES = {
    "AccessDenied": 403,
    "ConditionalRequestConflict": 409,
    "ExpiredToken": 400,
    "InternalError": 500,
    "InvalidObjectState": 403,
    "RequestTimeout": 400,
    "SlowDown": 503,
}
REPLY_FAULTS = ("lose reply", "reset reply", "truncate reply", "stall reply")
_REQUEST = re.compile(rb"(GET|PUT|HEAD|POST|DELETE) (/\S*) HTTP/1\.1\r\n")


class Proxy:
    """`fault(method, path)` returns None, or the fault to inject into that request.

    These keep the request from the server: a key of `ERROR_STATUSES`, "refuse" (`SlowDown`), "reset" and
    "stall". With one of `REPLY_FAULTS` the request takes effect; "lose reply" then answers `SlowDown`.
    """

    def __init__(self, upstream):
        self.endpoint = None
        self.requests = []
        self.request_headers = []
        self.reply_bytes = 0
        self.fault = lambda method, path: None
        self.upload_bytes_per_second = None
        self._upstream = urlsplit(upstream)

    def inject_faults(self, *faults, method=None):
        """Apply `faults` in order to the next requests, or only to those with `method`."""
        remaining = list(faults)
        self.fault = lambda verb, _: remaining.pop(0) if remaining and method in (None, verb) else None
        return remaining

    async def serve_connection(self, from_client, to_client):
        from_server, to_server = await asyncio.open_connection("127.0.0.1", self._upstream.port)
        reply_faults = []
        replies = asyncio.create_task(_forward_replies(self, from_server, to_client, reply_faults))
        is_forwarding = True
        with suppress(OSError):
            while data := await from_client.read(1 << 20):
                if request := _REQUEST.match(data):
                    self.requests.append(tuple(part.decode() for part in request.groups()))
                    self.request_headers.append(data.partition(b"\r\n\r\n")[0].decode())
                    fault = self.fault(*self.requests[-1])
                    if fault in REPLY_FAULTS:
                        reply_faults.append(fault)
                    elif fault:
                        _inject_fault(to_client, fault, has_body=request[1] != b"HEAD")
                        is_forwarding = False
                if self.upload_bytes_per_second:
                    await asyncio.sleep(len(data) / self.upload_bytes_per_second)
                if is_forwarding:
                    to_server.write(data)
        replies.cancel()
        to_server.close()
        to_client.close()


async def _forward_replies(proxy, from_server, to_client, reply_faults):
    with suppress(OSError):
        while data := await from_server.read(1 << 20):
            proxy.reply_bytes += len(data)
            if not reply_faults:
                to_client.write(data)
            elif reply_faults[0] == "truncate reply":
                to_client.write(data[:-1])
                break
            else:
                fault = reply_faults[0].removesuffix(" reply")
                return _inject_fault(to_client, "refuse" if fault == "lose" else fault)
    return to_client.close()


def _inject_fault(to_client, fault, has_body=True):
    if fault == "reset":
        no_linger = struct.pack("ii", 1, 0)
        to_client.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, no_linger)
        to_client.transport.abort()
    elif fault != "stall":
        code = "SlowDown" if fault == "refuse" else fault
        status, body = HTTPStatus(ERROR_STATUSES[code]), f"<Error><Code>{code}</Code></Error>"
        headers = f"Connection: close\r\nContent-Length: {len(body)}"
        to_client.write(f"HTTP/1.1 {status} {status.phrase}\r\n{headers}\r\n\r\n{body * has_body}".encode())


def shorten_retries(monkeypatch, retry_timeout_seconds=0.2, read_timeout_seconds=None):
    """Make the retries of this process take milliseconds."""
    monkeypatch.setattr(retries, "INITIAL_BACKOFF_SECONDS", 0.005)
    monkeypatch.setattr(bucket, "RETRY_TIMEOUT_SECONDS", retry_timeout_seconds)
    monkeypatch.setattr(bucket, "PROBE_TIMEOUT_SECONDS", retry_timeout_seconds)
    if read_timeout_seconds:
        monkeypatch.setattr(bucket, "READ_TIMEOUT_SECONDS", read_timeout_seconds)


@contextmanager
def start_s3_proxy(upstream, ssl_context=None):
    proxy, started = Proxy(upstream), threading.Event()
    stop = None

    async def main():
        nonlocal stop
        loop, stopping = asyncio.get_running_loop(), asyncio.Event()
        server = await asyncio.start_server(
            proxy.serve_connection, "127.0.0.1", 0, backlog=1024, ssl=ssl_context
        )
        scheme = "https" if ssl_context else "http"
        proxy.endpoint = f"{scheme}://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        stop = lambda: loop.call_soon_threadsafe(stopping.set)  # noqa: E731
        loop.set_exception_handler(lambda *_: None)  # clients that are killed leave broken connections
        started.set()
        await stopping.wait()
        server.close()

    thread = threading.Thread(target=lambda: asyncio.run(main()), daemon=True)
    thread.start()
    started.wait()
    try:
        yield proxy
    finally:
        stop()
        thread.join()
