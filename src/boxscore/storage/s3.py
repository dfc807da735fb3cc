"""The driver for S3. botocore handles the keys that S3 allows and obstore rejects."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from botocore.exceptions import BotoCoreError, ClientError
from obstore.exceptions import InvalidPathError

from boxscore.errors import InputError
from boxscore.storage import aws
from boxscore.storage.bucket import BucketDriver, ObjectMetadata
from boxscore.storage.retries import RequestError

_REJECTED_BY_OBSTORE = re.compile(r"^/|//|(^|/)\.\.?(/|$)|[\x00-\x1f\x7f]")


class S3Driver(BucketDriver):
    def __init__(self, url: str) -> None:
        super().__init__(url)
        if not re.fullmatch(r"[\w.-]+", self._bucket):
            raise InputError(f"{url} has no valid bucket name. Write it as s3://BUCKET/PREFIX.")
        self._configuration: aws.S3Configuration | None = None
        if self._bucket.endswith("--x-s3"):  # a directory bucket lists its keys in no order
            self.max_listing_cursors = 1

    def _get_configuration(self) -> aws.S3Configuration:
        configuration = self._configuration = self._configuration or aws.get_configuration(self._bucket)
        return configuration

    def _get_store(self, upload_bytes: int = 0, max_retries: int = 0) -> Any:
        configuration = self._get_configuration()
        configuration.freeze_credentials()  # obstore would report a failed refresh as an outage
        self._stores = configuration.stores
        return super()._get_store(upload_bytes, max_retries)

    def _create_store(self, client_options: Any, retry_config: Any) -> Any:
        return self._get_configuration().create_store(client_options, retry_config)

    def _reload_credentials(self) -> None:
        if (configuration := self._configuration) and configuration.has_stale_credentials():
            aws.clear_configurations()
            self._configuration = None

    def _suggest_remedy(self, error: RequestError) -> str:
        return aws.suggest_remedy(self._bucket, error)

    def _format_version(self, metadata: ObjectMetadata) -> str:
        return metadata["e_tag"] or ""

    def _parse_etag(self, version: str) -> str:
        return version

    def _iter_pages(self, start: str, last_path: str) -> Iterator[Sequence[ObjectMetadata]]:
        try:
            for page in super()._iter_pages(start, last_path):
                yield page
                last_path = max([last_path, *(metadata["path"] for metadata in page)])
        except (InvalidPathError, ValueError):
            for response in self._iter_listing_responses(Prefix=start, StartAfter=last_path):
                yield _parse_objects(response)

    def _list_level(self, start: str) -> tuple[Sequence[ObjectMetadata], Sequence[str]]:
        try:
            return super()._list_level(start)
        except (InvalidPathError, ValueError):
            responses = [*self._iter_listing_responses(Prefix=start, Delimiter="/")]
        return (
            [metadata for response in responses for metadata in _parse_objects(response)],
            [entry["Prefix"][:-1] for response in responses for entry in response.get("CommonPrefixes", [])],
        )

    def _fetch_object_metadata(self, path: str) -> ObjectMetadata:
        if not _REJECTED_BY_OBSTORE.search(path):
            return super()._fetch_object_metadata(path)
        response = self._call_botocore("head_object", Key=path)
        return {
            "path": path,
            "size": response["ContentLength"],
            "e_tag": response["ETag"],
            "last_modified": response["LastModified"],
        }

    def _get_object(self, path: str) -> tuple[bytes, str]:
        if not _REJECTED_BY_OBSTORE.search(path):
            return super()._get_object(path)
        response = self._call_botocore("get_object", Key=path)
        return response["Body"].read(), response["ETag"]

    def _put_object(self, path: str, data: bytes) -> None:
        if _REJECTED_BY_OBSTORE.search(path):
            self._call_botocore("put_object", Key=path, Body=data)
        else:
            super()._put_object(path, data)

    def _delete_objects(self, paths: list[str]) -> None:
        for path in filter(_REJECTED_BY_OBSTORE.search, paths):
            self._call_botocore("delete_object", Key=path)
        super()._delete_objects([path for path in paths if not _REJECTED_BY_OBSTORE.search(path)])

    def _call_botocore(self, operation: str, **parameters: Any) -> Any:
        configuration = self._get_configuration()
        return getattr(configuration.client, operation)(**configuration.request_parameters, **parameters)

    def _iter_listing_responses(self, **parameters: str) -> Iterator[Any]:
        configuration = self._get_configuration()
        paginator = configuration.client.get_paginator("list_objects_v2")
        return iter(paginator.paginate(**configuration.request_parameters, **parameters))

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        with super()._translate_errors():
            try:
                yield
            except ClientError as error:
                status = error.response["ResponseMetadata"]["HTTPStatusCode"]
                raise RequestError(status, error.response["Error"].get("Code")) from None
            except BotoCoreError:
                raise RequestError from None


def _parse_objects(response: Any) -> list[ObjectMetadata]:
    return [
        {
            "path": entry["Key"],
            "size": entry["Size"],
            "e_tag": entry["ETag"],
            "last_modified": entry["LastModified"],
        }
        for entry in response.get("Contents", [])
        if not entry["Key"].endswith("/")
    ]
