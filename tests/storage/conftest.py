import uuid

import pytest
from support.azure import format_connection_string, run_azure_server
from support.proxy import shorten_retries, start_s3_proxy


@pytest.fixture(scope="session")
def azure(tmp_path_factory):
    with run_azure_server(tmp_path_factory.mktemp("azure")) as server:
        yield server


@pytest.fixture
def container(azure, monkeypatch):
    """The URL of an empty prefix in an Azure container."""
    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", format_connection_string(azure.endpoint))
    return f"az://{azure.container}/{uuid.uuid4().hex[:8]}"


@pytest.fixture
def proxy(s3, monkeypatch):
    """A proxy in front of the S3 server, with short retries."""
    shorten_retries(monkeypatch, retry_timeout_seconds=1)
    with start_s3_proxy(s3.endpoint) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
        yield proxy
