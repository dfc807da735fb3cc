"""Credentials, endpoints and regions. Every server here is on loopback."""

import json
import pickle
import ssl
import subprocess
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import yaml
from support.proxy import start_s3_proxy
from support.s3 import KEY, SECRET

from boxscore.errors import InputError
from boxscore.storage import ConflictError, Directory, aws


@contextmanager
def serve_http(send_reply):
    """Yield the URL of a server that answers with `send_reply(request) -> (status, headers, body)`."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, headers, body = send_reply(self)
            self.send_response(status)
            for name, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)

        do_PUT = do_HEAD = do_GET

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture
def credentials_file(proxy, monkeypatch, tmp_path):
    """The absent shared credentials file of an environment that has no other credentials."""
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    return tmp_path / "credentials"


def send_each_kind_of_request(directory):
    """Use obstore, the fsspec filesystem, and botocore, which handles the key with a tab."""
    for key in ("a.jpg", "b\tc.jpg"):
        directory.write(key, b"content")
        assert directory.read(key) == b"content"
    assert len(directory.filesystem.ls(directory.url)) == len(directory.list_files()) == 2
    with directory.filesystem.open(directory.get_uri("a.jpg")) as file:
        assert file.read() == b"content"


def test_an_expired_token_is_replaced_by_the_renewed_one(proxy, bucket, credentials_file):
    def write_credentials(key):
        credentials_file.write_text(f"[default]\naws_access_key_id={key}\naws_secret_access_key={SECRET}\n")

    write_credentials("expired-key")
    proxy.fault = lambda *_: "ExpiredToken" if "expired-key" in proxy.request_headers[-1] else None
    directory = pickle.loads(pickle.dumps(Directory(bucket)))
    with pytest.raises(PermissionError, match="ExpiredToken"):
        directory.write("file", b"content")
    write_credentials(KEY)
    directory.write("file", b"content")
    assert directory.read("file") == b"content"


def test_an_expired_token_advises_a_new_login(proxy, bucket):
    proxy.fault = lambda *_: "ExpiredToken"
    with pytest.raises(InputError, match="Log in again"):
        Directory(bucket).list_files()


def test_credentials_that_cannot_be_refreshed_advise_a_new_login(bucket, credentials_file):
    credentials = {"Version": 1, "AccessKeyId": KEY, "SecretAccessKey": SECRET}
    output_path = credentials_file.with_name("output.json")
    output_path.write_text(json.dumps(credentials | {"Expiration": "2000-01-01T00:00:00Z"}))
    credentials_file.write_text(f"[default]\ncredential_process=cat {output_path}\n")
    with pytest.raises(InputError, match="Log in again"):
        Directory(bucket).list_files()


def test_a_worker_requests_instance_credentials_again(bucket, credentials_file, monkeypatch):
    failures = [(500, {}, b"")]

    def send_reply(request):
        credentials = {"AccessKeyId": KEY, "SecretAccessKey": SECRET, "Token": ""}
        if request.path.endswith("/role"):
            body = json.dumps(credentials | {"Expiration": "2999-01-01T00:00:00Z"}).encode()
            return failures.pop() if failures else (200, {}, body)
        return 200, {}, b"role"

    with serve_http(send_reply) as metadata_url:
        monkeypatch.setenv("AWS_EC2_METADATA_SERVICE_ENDPOINT", metadata_url)
        monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "false")
        directory = pickle.loads(pickle.dumps(Directory(bucket)))
        directory.write("file", b"content")
        assert directory.read("file") == b"content" and not failures


def test_the_ca_bundle_is_used(s3, proxy, bucket, monkeypatch, tmp_path):
    command = "openssl req -x509 -newkey rsa:2048 -nodes -keyout key.pem -out ca.pem -subj /CN=test"
    extensions = ["-addext", "subjectAltName=IP:127.0.0.1", "-addext", "basicConstraints=critical,CA:FALSE"]
    subprocess.run([*command.split(), *extensions], cwd=tmp_path, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "ca.pem", tmp_path / "key.pem")
    monkeypatch.delenv("AWS_CA_BUNDLE", raising=False)
    with start_s3_proxy(s3.endpoint, context) as tls_proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", tls_proxy.endpoint)
        with pytest.raises(InputError, match="Set AWS_CA_BUNDLE"):
            Directory(bucket).list_files()
        monkeypatch.setenv("AWS_CA_BUNDLE", str(tmp_path / "ca.pem"))
        send_each_kind_of_request(Directory(bucket))


def test_every_request_has_the_region_and_the_payer(proxy, bucket, monkeypatch):
    monkeypatch.delenv("AWS_DEFAULT_REGION")
    monkeypatch.setenv("AWS_REGION", "eu-west-2")
    monkeypatch.setenv("AWS_REQUEST_PAYER", "requester")
    send_each_kind_of_request(Directory(bucket))
    assert any("Botocore" in headers for headers in proxy.request_headers)
    for headers in proxy.request_headers:
        assert "/eu-west-2/s3/" in headers and "x-amz-request-payer: requester" in headers


def test_a_public_bucket_needs_no_credentials(s3, proxy, credentials_file):
    s3.client.mkdirs(s3.public_bucket, exist_ok=True)
    send_each_kind_of_request(Directory(f"s3://{s3.public_bucket}/data"))
    assert not any("authorization" in headers.lower() for headers in proxy.request_headers)


@pytest.mark.parametrize(
    ("region", "bucket_region", "host"),
    [
        ("cn-north-1", "cn-northwest-1", "s3.cn-northwest-1.amazonaws.com.cn"),
        ("us-east-1", "eu-west-2", "s3.eu-west-2.amazonaws.com"),
    ],
)
def test_both_clients_get_the_host_of_the_buckets_region(s3, monkeypatch, region, bucket_region, host):
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    monkeypatch.setenv("AWS_REGION", region)
    monkeypatch.setattr(aws, "_fetch_bucket_region", lambda *_: bucket_region)  # so no request is sent
    configuration = aws.S3Configuration("bucket")
    store_config = configuration.create_store({}, {}).config
    assert store_config["endpoint"] == configuration.client.meta.endpoint_url == f"https://{host}"
    assert store_config["region"] == bucket_region


def test_gcs_conditional_writes_compare_generations(monkeypatch):
    versions = []

    def send_reply(request):
        if "list-type" in request.path:
            return 200, {}, b"<ListBucketResult/>"
        if request.command == "PUT":
            if request.headers["x-goog-if-generation-match"] != str(len(versions)):
                return 412, {}, b""
            versions.append(request.body)
        headers = {"ETag": '"etag"', "x-goog-generation": len(versions)}
        return 200, headers | {"Last-Modified": "Fri, 01 Jan 2021 00:00:00 GMT"}, versions[-1]

    with serve_http(send_reply) as url:
        account = {"gcs_base_url": url, "disable_oauth": True}
        account |= dict.fromkeys(("client_email", "private_key", "private_key_id"), "")
        monkeypatch.setenv("GOOGLE_SERVICE_ACCOUNT_KEY", json.dumps(account))
        directory = Directory("gs://bucket/run")
        first_tag = directory.write_if_match("table", b"one", None)
        assert directory.read_with_etag("table") == (b"one", first_tag)
        directory.write_if_match("table", b"two", first_tag)
        for stale_tag in (None, first_tag):
            with pytest.raises(ConflictError):
                directory.write_if_match("table", b"late", stale_tag)
    assert versions == [b"one", b"two"]


def test_an_unusable_container_names_the_remedy(container):
    with pytest.raises(InputError, match="Check the container name"):
        Directory("az://absent/data").list_files()


def test_the_cluster_may_use_kms_keys_and_abort_uploads():
    stack = yaml.safe_load((Path(__file__).parents[2] / "cluster-access.yaml").read_text())
    statements = stack["Resources"]["Buckets"]["Properties"]["PolicyDocument"]["Statement"]
    statements = [statement["Fn::If"][1] if "Fn::If" in statement else statement for statement in statements]

    def list_actions(parameter):
        return {
            action for each in statements if parameter in str(each["Resource"]) for action in each["Action"]
        }

    assert list_actions("DataKey") == {"kms:Decrypt"}
    assert list_actions("ResultsKey") == {"kms:Decrypt", "kms:GenerateDataKey"}
    assert "s3:AbortMultipartUpload" in list_actions("ResultsBucket") - list_actions("DataBucket")
