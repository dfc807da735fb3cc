"""Drivers for Google Cloud Storage and Azure Blob Storage. obstore finds their credentials."""

import os
from typing import Any

from obstore.store import AzureStore, GCSStore

from boxscore.storage.bucket import BucketDriver
from boxscore.storage.retries import RequestError

_CONNECTION_STRING_FIELDS = {
    "AccountName": "account_name",
    "AccountKey": "account_key",
    "SharedAccessSignature": "sas_key",
    "BlobEndpoint": "endpoint",
}


class GcsDriver(BucketDriver):
    etag_field = "version"  # the object's generation

    def _create_store(self, client_options: Any, retry_config: Any) -> GCSStore:
        return GCSStore(self._bucket, client_options=client_options, retry_config=retry_config)

    def _suggest_remedy(self, error: RequestError) -> str:
        return (
            "Check the bucket name and GOOGLE_APPLICATION_CREDENTIALS, or log in again with "
            "`gcloud auth application-default login`. For a public bucket, set GOOGLE_SKIP_SIGNATURE=true."
        )


class AzureDriver(BucketDriver):
    max_listing_cursors = 1

    def _create_store(self, client_options: Any, retry_config: Any) -> AzureStore:
        fields = [
            field.partition("=") for field in os.getenv("AZURE_STORAGE_CONNECTION_STRING", "").split(";")
        ]
        config: Any = {
            _CONNECTION_STRING_FIELDS[name]: value
            for name, _, value in fields
            if name in _CONNECTION_STRING_FIELDS
        }
        return AzureStore.from_url(
            f"abfs://{self._bucket}", config=config, client_options=client_options, retry_config=retry_config
        )

    def _suggest_remedy(self, error: RequestError) -> str:
        return (
            "Check the container name, and AZURE_STORAGE_CONNECTION_STRING or AZURE_STORAGE_ACCOUNT_NAME and "
            "its credentials. To use `az login`, set AZURE_USE_AZURE_CLI=true."
        )
