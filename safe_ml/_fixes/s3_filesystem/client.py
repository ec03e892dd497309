"""The boto3 client: how it is configured, and what its errors become."""

from __future__ import annotations

# boto3 needs this module, which can no longer be imported if the first use of S3 is in an exit handler.
import concurrent.futures.thread  # noqa: F401
import contextlib
import os
import re
import threading
from typing import Any, NamedTuple

from safe_ml._core import forks
from safe_ml._fixes.s3_filesystem import status
from safe_ml._fixes.s3_filesystem.calls import CALLS
from safe_ml._fixes.s3_filesystem.interrupts import pass_on_if_from_handler
from safe_ml._fixes.s3_filesystem.status import Failure

# The same as tensorflow-io's, in which 500 and above are INTERNAL and all else is UNKNOWN.
_BY_HTTP_STATUS = {
    400: status.INVALID_ARGUMENT,
    401: status.UNAUTHENTICATED,
    403: status.PERMISSION_DENIED,
    404: status.NOT_FOUND,
    405: status.PERMISSION_DENIED,
    406: status.PERMISSION_DENIED,
    407: status.PERMISSION_DENIED,
    408: status.RESOURCE_EXHAUSTED,
    412: status.FAILED_PRECONDITION,
    416: status.OUT_OF_RANGE,
}
_SECRET_VARIABLES = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
_SECRET_TEXT = r"(?<=://)[^@\s]{0,200}:[^@\s]{0,200}(?=@)|(?:Credential|Signature|Token)=[^\s,&]+"
# Local stores take shorter ones, such as "test".
_SHORTEST_AWS_KEY = 16
# A ceiling, not a cost: connections open on demand, and each one over it logs a warning.
_MOST_CONNECTIONS = 256


class Location(NamedTuple):
    bucket: str
    key: str

    @classmethod
    def parse(cls, path: bytes) -> Location:
        try:
            bucket, _, key = path.decode().partition("://")[2].partition("/")
        except UnicodeDecodeError:
            raise Failure(status.INVALID_ARGUMENT, f"{path!r} is not UTF-8, as S3 keys must be") from None
        if not re.fullmatch(r"[\w.-]+", bucket):
            # Not quoted, since it may be a key and a secret, as other tools accept there.
            raise Failure(status.INVALID_ARGUMENT, "an S3 path starts with s3:// and the name of a bucket")
        return cls(bucket, key)

    def as_object(self) -> Location:
        if not self.key:
            raise Failure(status.INVALID_ARGUMENT, f"{self} names a bucket, not an object")
        return self

    def as_directory(self) -> Location:
        return self if not self.key or self.key.endswith("/") else self.plus("/")

    def plus(self, text: str) -> Location:
        return Location(self.bucket, self.key + text)

    def __str__(self) -> str:
        return f"s3://{self.bucket}/{self.key}"


class Client:
    def __init__(self) -> None:
        self._reset()
        # A child must not read from its parent's connections.
        forks.in_forked_child(self._reset)

    def _reset(self) -> None:
        self._lock = threading.RLock()
        self._client: Any = None
        self._credentials: Any = None

    def connect(self) -> Any:
        with self._lock:
            if self._client is None:
                try:
                    self._client = self._create()
                except Failure:
                    raise
                except Exception as error:
                    reason = self._describe(error)
                    raise Failure(status.FAILED_PRECONDITION, f"cannot set up s3://: {reason}") from None
            return self._client

    def disconnect(self) -> None:
        """Close idle connections. A later request opens new ones."""
        if hasattr(self._client, "close"):
            self._client.close()

    def request(self, operation: str, where: Location, **parameters: Any) -> Any:
        """Make one request, with boto3's retries. An operation on a bucket takes no key."""
        if operation not in ("head_bucket", "list_objects_v2"):
            parameters["Key"] = where.key
        client = self._client or self.connect()
        try:
            return getattr(client, operation)(Bucket=where.bucket, **parameters)
        except Failure:
            raise
        except Exception as error:
            raise self.failure(error, where) from None

    def failure(self, error: Exception, where: Location) -> Failure:
        response = getattr(error, "response", None)
        if not isinstance(response, dict):
            return Failure(status.UNKNOWN, f"{where}: {self._describe(error)}")
        http = response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
        code = _BY_HTTP_STATUS.get(http, status.INTERNAL if http >= 500 else status.UNKNOWN)
        message = f"{where}: {self._describe(error)}"
        if code == status.PERMISSION_DENIED and self._credentials is None:
            message += " (boto3 found no credentials, so the request was anonymous)"
            # Look again next time: their source may have been out of reach for a moment.
            self._client = None
        return Failure(code, message)

    def _create(self) -> Any:
        try:
            import boto3
            from botocore import UNSIGNED
            from botocore.config import Config
        except ImportError as error:
            advice = f"s3:// needs boto3 ({error}). Run: pip install boto3, or install safe-ml[s3]"
            raise Failure(status.UNIMPLEMENTED, advice) from None
        session = boto3.DEFAULT_SESSION or boto3.Session()
        self._credentials = session.get_credentials()
        # As in tensorflow-io, the body is not signed. boto3 sends a checksum of it.
        options: dict[str, Any] = {"s3": {"payload_signing_enabled": False}}
        if self._credentials is None:
            options["signature_version"] = UNSIGNED
        if "response_checksum_validation" in Config.OPTION_DEFAULTS:
            # Every read is of a range, for which some stores send the whole object's checksum.
            options["response_checksum_validation"] = "when_required"
        for option, variable in (
            ("connect_timeout", "S3_CONNECT_TIMEOUT_MSEC"),
            ("read_timeout", "S3_REQUEST_TIMEOUT_MSEC"),
        ):
            milliseconds = number_from(variable)
            if milliseconds is not None:
                options[option] = milliseconds / 1000 or None
        config = Config(max_pool_connections=_MOST_CONNECTIONS, **options)
        client = session.client("s3", config=config, **connection_settings())
        client.meta.events.register("before-send.s3", CALLS.check_cancelled)
        client.meta.events.register_first("needs-retry.s3", _before_retry)
        return client

    def _describe(self, error: Exception) -> str:
        """The error in words, less any credentials that a server or boto3 has put in them."""
        pass_on_if_from_handler(error)
        name = type(error).__name__
        if name == "CredentialRetrievalError":  # It quotes the output of the user's credential process.
            return f"{name}: the source of credentials failed"
        secrets = [os.environ.get(variable) for variable in _SECRET_VARIABLES]
        with contextlib.suppress(Exception):
            secrets += self._credentials.get_frozen_credentials()[:3]
        text = re.sub(_SECRET_TEXT, "***", str(error))
        for secret in sorted(" ".join(filter(None, secrets)).split(), key=len, reverse=True):
            could_be_in_a_word = secret.isalpha() and len(secret) < _SHORTEST_AWS_KEY
            text = re.sub(rf"\b{secret}\b" if could_be_in_a_word else re.escape(secret), "***", text)
        return text if hasattr(error, "operation_name") else f"{name}: {text}"


def _before_retry(caught_exception: Exception | None = None, **_: object) -> None:
    if caught_exception:
        pass_on_if_from_handler(caught_exception)


def connection_settings() -> dict[str, Any]:
    """boto3's arguments for tensorflow-io's variables. Where they are None, boto3 decides."""
    get = os.environ.get
    use_ssl = get("S3_USE_HTTPS") != "0"
    endpoint = get("S3_ENDPOINT") or None
    if endpoint and "://" not in endpoint:
        endpoint = f"{'https' if use_ssl else 'http'}://{endpoint}"
    return {
        "endpoint_url": endpoint,
        "use_ssl": use_ssl,
        "verify": False if get("S3_VERIFY_SSL") == "0" else get("S3_CA_FILE") or None,
        "region_name": get("AWS_REGION") or get("S3_REGION") or None,
    }


def number_from(variable: str) -> int | None:
    text = os.environ.get(variable, "").strip()
    if text and not text.isdecimal():
        raise Failure(status.INVALID_ARGUMENT, f"{variable} must be a whole number, not {text!r}")
    return int(text) if text else None


CLIENT = Client()
