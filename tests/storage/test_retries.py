"""The response of the object-store drivers and the lease to each kind of failed request."""

import json
import time

import pytest
from support.azure import format_connection_string
from support.proxy import shorten_retries, start_s3_proxy

from boxscore.artifacts import lease
from boxscore.errors import OutputBusyError
from boxscore.storage import ArchivedError, ConflictError, Directory, UnavailableError
from boxscore.storage import bucket as bucket_driver

TRANSIENT_FAULTS = ["ExpiredToken", "RequestTimeout", "AccessDenied", "InternalError", "reset", "reset reply"]


@pytest.fixture(params=[pytest.param(name, marks=pytest.mark.integration) for name in ("s3", "azure")])
def proxied(request, monkeypatch):
    """A proxy, and a directory behind it that holds `d/file.txt`."""
    shorten_retries(monkeypatch, retry_timeout_seconds=1)
    url = request.getfixturevalue("bucket" if request.param == "s3" else "container")
    with start_s3_proxy(request.getfixturevalue(request.param).endpoint) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
        monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", format_connection_string(proxy.endpoint))
        directory = Directory(url)
        directory.write("d/file.txt", b"content")
        proxy.requests.clear()
        yield proxy, directory


def wait_until(predicate):
    deadline = time.monotonic() + 60
    while not predicate():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.parametrize("fault", TRANSIENT_FAULTS)
def test_every_operation_survives_a_transient_fault(proxied, fault):
    proxy, directory = proxied
    for operation, expected in (
        (lambda: Directory(directory.url).read("d/file.txt"), b"content"),
        (lambda: directory.read("d/file.txt"), b"content"),
        (lambda: directory.has_key("d/file.txt"), True),
        (lambda: directory.filesystem.cat_file(directory.get_uri("d/file.txt"), 1, 4), b"ont"),
        (lambda: directory.write("new.txt", b"new"), None),
        (lambda: directory.remove_key("d"), None),
        (lambda: directory.list_files()["path"].to_pylist(), ["new.txt"]),
    ):
        remaining_faults = proxy.inject_faults(fault, fault)
        assert operation() == expected
        assert not remaining_faults


def test_a_truncated_response_is_fetched_again(proxy, bucket):
    directory = Directory(bucket)
    directory.write("file.txt", b"content")
    remaining_faults = proxy.inject_faults("truncate reply")
    assert directory.read("file.txt") == b"content" and not remaining_faults


def test_a_listing_resumes_after_a_failed_page(proxy, bucket):
    directory, keys = Directory(bucket), [f"{index:04}.jpg" for index in range(1003)]
    for key in keys:
        directory.write(key, b"")
    remaining_faults = proxy.inject_faults(None, "ExpiredToken")
    assert directory.list_files()["path"].to_pylist() == keys and not remaining_faults


def test_keys_that_obstore_rejects_are_retried_and_removed(proxy, bucket):
    directory = Directory(bucket)
    for key in ("d/a\tb.jpg", "d//c.jpg"):
        proxy.inject_faults("ExpiredToken", "reset")
        directory.write(key, b"content")
        proxy.inject_faults("RequestTimeout", "reset")
        assert directory.read(key) == b"content"
    assert len(directory.filesystem.ls(directory.get_uri("d"))) == 2
    directory.remove_key("d")
    assert not directory.list_files()


def test_a_permanent_denial_stops_being_retried(proxied):
    proxy, directory = proxied
    proxy.fault = lambda method, path: "AccessDenied"
    for _ in range(100):
        with pytest.raises(PermissionError, match="AccessDenied"):
            directory.read("d/file.txt")
    assert len(proxy.requests) == 100 + 8 * 3


def test_an_outage_is_an_os_error(proxied):
    proxy, directory = proxied
    proxy.fault = lambda method, path: "RequestTimeout"
    with pytest.raises(UnavailableError, match="RequestTimeout"):
        directory.read("d/file.txt")


def test_a_glacier_object_is_archived_and_requested_once(proxy, bucket):
    proxy.fault = lambda method, path: "InvalidObjectState" if path.endswith(".jpg") else None
    with pytest.raises(ArchivedError, match=r"a\.jpg is in an archive"):
        Directory(bucket).read("a.jpg")
    assert sum(path.endswith(".jpg") for _, path in proxy.requests) == 1


def test_a_blob_in_the_archive_tier_is_archived(azure, container):
    Directory(container).write("a.jpg", b"content")
    azure.send_put(
        f"{container.removeprefix('az://')}/a.jpg", "comp", "tier", {"x-ms-access-tier": "Archive"}
    )
    with pytest.raises(ArchivedError):
        Directory(container).read("a.jpg")


@pytest.mark.parametrize("operation", ["write", "write_if_match", "upload_file"])
def test_an_upload_may_outlast_the_read_timeout(proxy, bucket, operation, monkeypatch, tmp_path):
    monkeypatch.setattr(bucket_driver, "READ_TIMEOUT_SECONDS", 0.5)
    directory, path, data = Directory(bucket), tmp_path / "weights", bytes(range(256)) * 24_000
    path.write_bytes(data)
    proxy.upload_bytes_per_second = len(data) / 1.5
    arguments = {"write": [data], "write_if_match": [data, None], "upload_file": [path]}[operation]
    getattr(directory, operation)("weights", *arguments)
    assert directory.read("weights") == data


def test_a_multipart_upload_survives_a_lost_completion(proxy, bucket, tmp_path):
    directory, path = Directory(bucket), tmp_path / "weights"
    path.write_bytes(bytes(range(256)) * 24_000)
    remaining_faults = proxy.inject_faults(None, "reset reply", method="POST")
    directory.upload_file("weights", path)
    assert directory.read("weights") == path.read_bytes() and not remaining_faults


@pytest.mark.parametrize(
    "fault", ["reset", "reset reply", "stall", "stall reply", "ConditionalRequestConflict", "RequestTimeout"]
)
def test_a_failed_conditional_write_is_read_back_and_retried(proxied, fault, monkeypatch):
    proxy, directory = proxied
    monkeypatch.setattr(bucket_driver, "READ_TIMEOUT_SECONDS", 0.5)
    directory, tag = Directory(directory.url), None
    for data in (b"created", b"replaced"):
        remaining_faults = proxy.inject_faults(fault, method="PUT")
        tag = directory.write_if_match("table", data, tag)
        assert directory.read_with_etag("table") == (data, tag) and not remaining_faults
    proxy.inject_faults(fault, method="PUT")
    with pytest.raises(ConflictError):
        directory.write_if_match("table", b"late", None)


def test_a_heartbeat_whose_responses_are_lost_keeps_the_lease(proxied, monkeypatch):
    proxy, directory = proxied
    held_lease = lease.acquire_lease(directory)
    proxy.fault = lambda method, path: "lose reply"
    with pytest.raises(UnavailableError):
        held_lease.confirm_ownership()
    proxy.inject_faults()
    held_lease.confirm_ownership()
    held_lease.release()
    assert json.loads(directory.read(lease.LEASE_KEY))["seconds"] == 0


def test_the_heartbeat_outlives_an_outage_and_excludes_a_second_run(proxied, monkeypatch):
    proxy, directory = proxied
    monkeypatch.setattr(lease, "EXPIRY_SECONDS", 3)
    monkeypatch.setattr(bucket_driver, "RETRY_TIMEOUT_SECONDS", 0)
    held_lease = lease.acquire_lease(directory)
    remaining_faults = proxy.inject_faults("InternalError", "reset", "reset reply", method="PUT")
    wait_until(lambda: not remaining_faults)
    request_count = len(proxy.requests)
    wait_until(lambda: len(proxy.requests) > request_count + 3)
    with pytest.raises(OutputBusyError):
        lease.acquire_lease(Directory(directory.url))
    held_lease.release()


def test_a_lease_that_another_run_took_is_lost(bucket):
    directory = Directory(bucket)
    held_lease = lease.acquire_lease(directory)
    directory.write(lease.LEASE_KEY, b'{"holder": "other", "seconds": 20}')
    with pytest.raises(OutputBusyError):
        held_lease.confirm_ownership()
    held_lease.release()
    assert json.loads(directory.read(lease.LEASE_KEY))["holder"] == "other"


def test_an_empty_lease_file_is_replaced(bucket):
    Directory(bucket).write(lease.LEASE_KEY, b"")
    lease.acquire_lease(Directory(bucket)).release()
    assert json.loads(Directory(bucket).read(lease.LEASE_KEY))["seconds"] == 0


def test_taking_a_local_lease_deletes_only_its_own_temporary_files(tmp_path):
    (tmp_path / "_work").mkdir()
    for name in ("notes.tmp", f"{'a' * 32}.tmp"):
        (tmp_path / "_work" / name).touch()
    lease.acquire_lease(Directory(tmp_path)).release()
    assert [path.name for path in (tmp_path / "_work").iterdir()] == ["notes.tmp"]
