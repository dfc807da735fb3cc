"""SeaweedFS as a real S3 server on loopback."""

import json
import shutil
import socket
import subprocess
import time
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import s3fs

KEY, SECRET = "test-key", "test-secret-0123456789"


@dataclass(frozen=True)
class S3Server:
    endpoint: str
    bucket: str = "bucket"
    public_bucket: str = "public"

    @property
    def environment(self):
        return {
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }

    @property
    def client(self):
        return s3fs.S3FileSystem(
            key=KEY,
            secret=SECRET,
            endpoint_url=self.endpoint,
            client_kwargs={"region_name": "us-east-1"},
            use_listings_cache=False,
        )


def find_free_ports(count):
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [listener.getsockname()[1] for listener in sockets]


@contextmanager
def start_s3_server(directory, host="127.0.0.1"):
    weed = shutil.which("weed")
    assert weed, "SeaweedFS is not on PATH: run the README's test command, which installs it"
    identity = {
        "name": "test",
        "credentials": [{"accessKey": KEY, "secretKey": SECRET}],
        "actions": ["Admin"],
    }
    public_actions = [f"{action}:{S3Server.public_bucket}" for action in ("Read", "Write", "List")]
    anonymous = {"name": "anonymous", "actions": public_actions}
    (directory / "s3.json").write_text(json.dumps({"identities": [identity, anonymous]}))
    names = [f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]
    ports = dict(zip(names, find_free_ports(len(names)), strict=True))
    command = [
        *(weed, "server", f"-dir={directory}", f"-ip={host}", f"-ip.bind={host}", "-master.telemetry=false"),
        *("-s3", f"-s3.config={directory / 's3.json'}", "-s3.port.iceberg=0", "-volume.max=64"),
        *("-master.volumeSizeLimitMB=512", *(f"-{name}={port}" for name, port in ports.items())),
    ]
    with (directory / "weed.log").open("w") as log:
        process = subprocess.Popen(command, stdout=log, stderr=log, cwd=directory)
    try:
        server = S3Server(f"http://{host}:{ports['s3.port']}")
        _wait_until_writable(server, (host, ports["s3.port"]))
        yield server
    finally:
        process.kill()
        process.wait()


def _wait_until_writable(server, address):
    deadline = time.monotonic() + 90
    while True:
        try:
            socket.create_connection(address).close()
            server.client.mkdirs(server.bucket, exist_ok=True)
            server.client.pipe_file(f"{server.bucket}/ready", b"ready")
            return
        except OSError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.2)
