"""Azurite, Microsoft's Azure Blob Storage emulator, on loopback."""

import base64
import hmac
import os
import shutil
import subprocess
import time
import urllib.request
from contextlib import contextmanager
from dataclasses import dataclass
from email.utils import formatdate
from pathlib import Path

from support.s3 import find_free_ports

ACCOUNT, ACCOUNT_KEY = "test", base64.b64encode(b"test-account-key").decode()
_INSTALL_DIRECTORY = Path(__file__).parents[2] / ".tools/azurite/node_modules/.bin"


@dataclass(frozen=True)
class AzureServer:
    endpoint: str
    container: str = "container"

    def send_put(self, path, parameter, value, headers=()):
        """Send an empty PUT to `path?parameter=value`, signed with the account key."""
        headers = {"x-ms-date": formatdate(usegmt=True), "x-ms-version": "2023-11-03", **dict(headers)}
        signed_lines = [
            *("PUT", *[""] * 11),  # the standard headers, which are all absent
            *(f"{name}:{text}" for name, text in sorted(headers.items())),
            *(f"/{ACCOUNT}/{ACCOUNT}/{path}", f"{parameter}:{value}"),
        ]
        signature = hmac.digest(base64.b64decode(ACCOUNT_KEY), "\n".join(signed_lines).encode(), "sha256")
        headers["Authorization"] = f"SharedKey {ACCOUNT}:{base64.b64encode(signature).decode()}"
        url = f"{self.endpoint}/{ACCOUNT}/{path}?{parameter}={value}"
        urllib.request.urlopen(urllib.request.Request(url, headers=headers, method="PUT")).close()


def format_connection_string(endpoint):
    return f"AccountName={ACCOUNT};AccountKey={ACCOUNT_KEY};BlobEndpoint={endpoint}/{ACCOUNT}"


@contextmanager
def run_azure_server(directory):
    program = shutil.which("azurite-blob", path=_INSTALL_DIRECTORY) or shutil.which("azurite-blob")
    assert program, "Azurite is not installed: run the README's test command, which installs it"
    (port,) = find_free_ports(1)
    command = [program, "--blobHost", "127.0.0.1", "--blobPort", str(port), "--disableTelemetry"]
    command += ["--inMemoryPersistence", "--silent", "--skipApiVersionCheck"]
    environment = os.environ | {"AZURITE_ACCOUNTS": f"{ACCOUNT}:{ACCOUNT_KEY}"}
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, cwd=directory, env=environment)
    try:
        server = AzureServer(f"http://127.0.0.1:{port}")
        _create_container(server)
        yield server
    finally:
        process.kill()
        process.wait()


def _create_container(server):
    deadline = time.monotonic() + 90
    while True:
        try:
            return server.send_put(server.container, "restype", "container")
        except OSError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.2)
