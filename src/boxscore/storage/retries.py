"""Classification of failed object-store requests, and the policy for retrying them."""

import random
import re
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from boxscore.storage.driver import ArchivedError, UnavailableError

INITIAL_BACKOFF_SECONDS = 0.2
_MAX_BACKOFF_SECONDS = 5.0
_MAX_DENIED_ATTEMPTS = 4
_RETRIED_DENIALS_PER_MINUTE = 8

_ARCHIVED_CODES = {"InvalidObjectState", "BlobArchived"}
# NoSuchUpload answers the repeated completion of a multipart upload whose first response was lost.
_TRANSIENT_CODES = {"RequestTimeout", "IncompleteBody", "BadDigest", "NoSuchUpload"}
UNTRUSTED_CERTIFICATE = "untrusted TLS certificate"


@dataclass
class RequestError(Exception):
    """A failed request. It omits the response's text, which can quote an access key or a session token."""

    status: int | None = None
    """The HTTP status, or None without a response."""
    code: str | None = None

    @classmethod
    def from_obstore(cls, error: Exception) -> "RequestError":
        """obstore exposes the status and the error code only in its message."""
        status = re.search(r"status code: (\d{3})", str(error))
        code = re.search(r"(?:<Code>|\(code: )(\w+)", str(error))
        if "InvalidCertificate" in str(error):
            return cls(code=UNTRUSTED_CERTIFICATE)
        if isinstance(error, FileNotFoundError):
            return cls(404, code[1] if code else None)
        return cls(int(status[1]) if status else None, code[1] if code else None)

    def __str__(self) -> str:
        return self.code or (f"HTTP {self.status}" if self.status else "no response")

    @property
    def is_transient(self) -> bool:
        if self.code in _ARCHIVED_CODES or self.code == "AccessDenied":
            return False
        is_client_error = self.status in range(400, 500) and self.status not in (408, 409, 429)
        return not is_client_error or self.code in _TRANSIENT_CODES

    @property
    def is_denial(self) -> bool:
        return not self.is_transient and self.status != 404 and self.code not in _ARCHIVED_CODES

    def to_os_error(self, uri: str) -> OSError:
        if self.is_transient:
            return UnavailableError(
                f"Requests for {uri} kept failing ({self}). Rerun the command when the storage is available."
            )
        if self.is_denial:
            return PermissionError(f"Access to {uri} was denied ({self})")
        if self.status == 404:
            return FileNotFoundError(f"{uri} does not exist")
        return ArchivedError(f"{uri} is in an archive storage class ({self}). Restore it to read it.")


class RetryPolicy:
    """Exponential backoff with jitter.

    A denial can be transient: credentials expire, and policies take time to propagate. It gets a few attempts
    with reloaded credentials, but only a few requests a minute may exhaust those, so that a permanently
    denied bucket fails fast.
    """

    def __init__(self, reload_credentials: Callable[[], None]) -> None:
        self._reload_credentials = reload_credentials
        self._reload_lock, self._reload_count = threading.Lock(), 0
        self._denial_times: deque[float] = deque(maxlen=_RETRIED_DENIALS_PER_MINUTE)

    def run_request[T](self, send_request: Callable[[], T], timeout_seconds: float) -> T:
        """Call `send_request`, retrying a transient `RequestError` for `timeout_seconds` after the first."""
        backoff_seconds, denied_count, deadline = INITIAL_BACKOFF_SECONDS, 0, None
        while True:
            reload_count = self._reload_count
            try:
                return send_request()
            except RequestError as error:
                if error.is_denial and self._has_denial_budget():
                    denied_count += 1
                    if denied_count == _MAX_DENIED_ATTEMPTS:
                        self._denial_times.append(time.monotonic())
                        raise
                    with self._reload_lock:
                        if reload_count == self._reload_count:  # concurrent requests share one reload
                            self._reload_credentials()
                            self._reload_count += 1
                else:
                    deadline = deadline or time.monotonic() + timeout_seconds
                    if not error.is_transient or time.monotonic() > deadline:
                        raise
            time.sleep(backoff_seconds * random.uniform(0.5, 1.5))
            backoff_seconds = min(2 * backoff_seconds, _MAX_BACKOFF_SECONDS)

    def _has_denial_budget(self) -> bool:
        times = self._denial_times
        return len(times) < _RETRIED_DENIALS_PER_MINUTE or time.monotonic() - times[0] > 60
