"""The one S3 configuration: botocore resolves it, and both obstore and botocore send requests with it."""

import os
import re
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import botocore.config
import botocore.session
from botocore import exceptions
from obstore.store import S3Store

from boxscore.errors import InputError
from boxscore.storage.retries import UNTRUSTED_CERTIFICATE, RequestError

_CREDENTIALS_UNAVAILABLE = "credentials could not be refreshed"
_EXPIRED_CODES = {"ExpiredToken", "TokenRefreshRequired", "InvalidToken", _CREDENTIALS_UNAVAILABLE}
_CONFIGURATION_ERRORS = (
    exceptions.ProfileNotFound,
    exceptions.ConfigParseError,
    exceptions.InvalidConfigError,
    exceptions.InvalidRegionError,
    exceptions.PartialCredentialsError,
)


class S3Configuration:
    """The endpoint, region, credentials, CA bundle and payer for one bucket."""

    def __init__(self, bucket: str) -> None:
        self._bucket = bucket
        self.stores: dict[tuple[timedelta, int], S3Store] = {}
        """A cache that the bucket's drivers share, because each store loads the system's CA certificates."""
        self._session = botocore.session.get_session()
        self._credentials = _load_credentials(self._session)
        self._root_certificate = _read_ca_bundle(self._session)
        self.request_parameters = {"Bucket": bucket}
        """The arguments that every call of `client` requires."""
        if os.getenv("AWS_REQUEST_PAYER", "").lower() in ("requester", "true", "1", "yes", "on"):
            self.request_parameters["RequestPayer"] = "requester"
        region = os.getenv("AWS_REGION") or self._session.get_config_variable("region") or "us-east-1"
        self.client = self._create_client(region)
        if re.search(r"\.amazonaws\.com(\.cn)?$", self.client.meta.endpoint_url):
            self.client = self._create_client(_fetch_bucket_region(self.client, bucket) or region)

    def create_store(self, client_options: Any, retry_config: Any) -> S3Store:
        config: Any = {
            "endpoint": self.client.meta.endpoint_url,
            "region": self.client.meta.region_name,
            "skip_signature": self._credentials is None,
            "request_payer": "RequestPayer" in self.request_parameters,
        }
        if self._root_certificate:
            client_options = client_options | {"root_certificate": self._root_certificate}
        return S3Store(
            self._bucket,
            config=config,
            client_options=client_options,
            retry_config=retry_config,
            credential_provider=self._get_credentials if self._credentials else None,
        )

    def freeze_credentials(self) -> Any:
        """Return the current access key, secret key and token, or None if requests are unsigned."""
        return _freeze_credentials(self._credentials)

    def has_stale_credentials(self) -> bool:
        """Return whether a new lookup finds other credentials, as after a login or a failed lookup."""
        try:
            latest = _freeze_credentials(_load_credentials(botocore.session.get_session()))
            return latest is not None and latest != self.freeze_credentials()
        except RequestError:
            return True

    def _get_credentials(self) -> Any:
        credentials = self.freeze_credentials()
        return {
            "access_key_id": credentials.access_key,
            "secret_access_key": credentials.secret_key,
            "token": credentials.token,
            # botocore refreshes credentials at least 10 minutes before they expire.
            "expires_at": datetime.now(UTC) + timedelta(minutes=9),
        }

    def _create_client(self, region: str) -> Any:
        config = botocore.config.Config(
            signature_version=None if self._credentials else botocore.UNSIGNED,
            connect_timeout=5,
            retries={"total_max_attempts": 1},
        )
        try:
            client = self._session.create_client("s3", region, config=config)
        except _CONFIGURATION_ERRORS as error:
            raise InputError(f"The AWS configuration is invalid: {error}") from None
        except ValueError:
            raise InputError("AWS_ENDPOINT_URL is not a URL. Write it as https://HOST:PORT.") from None
        if "@" in client.meta.endpoint_url:
            raise InputError(
                "AWS_ENDPOINT_URL contains a password. Use AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
            )
        return client

    def suggest_remedy(self, error: RequestError) -> str:
        """Return advice for a first request that failed with `error`."""
        server = urlsplit(self.client.meta.endpoint_url).netloc
        if error.code == UNTRUSTED_CERTIFICATE:
            return f"Set AWS_CA_BUNDLE to the PEM file of the CA that signed the certificate of {server}."
        if error.status == 404:
            return f"{server} has no bucket '{self._bucket}': correct the name, or create the bucket."
        if error.status in (401, 403):
            cause = f"{server} refused the credentials" if self._credentials else "No credentials were found"
            return (
                f"{cause}: check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE. "
                "For a requester-pays bucket, set AWS_REQUEST_PAYER=requester."
            )
        return f"No S3 service answers at {server}: check AWS_ENDPOINT_URL, the region and the network."


def suggest_remedy(bucket: str, error: RequestError) -> str:
    """Return advice for a first request to `bucket` that failed with `error`."""
    if error.code in _EXPIRED_CODES:
        return "The AWS credentials have expired. Log in again (`aws sso login`), or renew AWS_SESSION_TOKEN."
    try:
        return get_configuration(bucket).suggest_remedy(error)
    except RequestError:
        return "The bucket's region could not be looked up: check the network, AWS_REGION and AWS_CA_BUNDLE."


def get_configuration(bucket: str) -> S3Configuration:
    """Return the configuration of `bucket`, which is cached while the AWS environment variables are equal."""
    environment = frozenset(item for item in os.environ.items() if item[0].startswith("AWS_"))
    return _create_configuration(bucket, environment)


def clear_configurations() -> None:
    _create_configuration.cache_clear()


@lru_cache
def _create_configuration(bucket: str, environment: frozenset[tuple[str, str]]) -> S3Configuration:
    return S3Configuration(bucket)


def _load_credentials(session: botocore.session.Session) -> Any:
    try:
        return session.get_credentials()
    except _CONFIGURATION_ERRORS as error:
        raise InputError(f"The AWS configuration is invalid: {error}") from None
    except exceptions.BotoCoreError:
        raise RequestError(401, _CREDENTIALS_UNAVAILABLE) from None


def _freeze_credentials(credentials: Any) -> Any:
    try:
        return credentials.get_frozen_credentials() if credentials else None
    except (exceptions.BotoCoreError, exceptions.ClientError, RuntimeError):  # RuntimeError: expired
        raise RequestError(401, _CREDENTIALS_UNAVAILABLE) from None


def _read_ca_bundle(session: botocore.session.Session) -> bytes | None:
    path = session.get_config_variable("ca_bundle")
    try:
        return Path(path).read_bytes() if path else None
    except OSError as error:
        raise InputError(f"AWS_CA_BUNDLE={path} cannot be read: {error.strerror}. Use a PEM file.") from None


def _fetch_bucket_region(client: Any, bucket: str) -> str | None:
    """Ask AWS for the region, which it names even in a denial. obstore follows no redirect to it."""
    try:
        response = client.head_bucket(Bucket=bucket)
    except exceptions.ClientError as error:
        response = error.response
    except exceptions.BotoCoreError:
        raise RequestError from None
    metadata = response["ResponseMetadata"]
    if metadata["HTTPStatusCode"] >= 500:
        raise RequestError(metadata["HTTPStatusCode"])
    return metadata["HTTPHeaders"].get("x-amz-bucket-region")
