"""HTTP client for a scheduler extender. It ignores redirects and proxies, so it reaches only the configured URL."""

import ssl
import time
from typing import Final

import msgspec
import urllib3

# The limit on concurrent `bind` calls. The filter and score calls share a second limit of the same size.
MAX_CALLS: Final = 64
_MAX_RESPONSE_MB: Final = 256
_CHUNK_BYTES: Final = 1 << 16
_HEADERS: Final = {"Content-Type": "application/json"}


class ExtenderUnavailable(Exception):
    """Raised when a call gets no usable response. The message reaches users, so it omits the URL and the body."""


def validate_url(url: str) -> None:
    """Raise ValueError for an invalid URL. The message does not quote the URL, which may contain a password."""
    try:
        parts = urllib3.util.parse_url(url)
    except urllib3.exceptions.LocationParseError:
        parts = urllib3.util.Url()
    if parts.scheme not in ("http", "https") or not parts.host or parts.auth or parts.query or parts.fragment:
        raise ValueError("expected a URL of the form 'http[s]://HOST:PORT/PATH', with no user, password or query")


class ExtenderClient:
    def __init__(self, url: str, timeout: float, ca: str | None, cert: str | None, key: str | None) -> None:
        self._path, self._timeout = (urllib3.util.parse_url(url).path or "").rstrip("/"), timeout
        tls_args = {"ssl_context": _create_ssl_context(ca, cert, key)} if url.lower().startswith("https:") else {}
        self._pool = urllib3.connection_from_url(url, maxsize=2 * MAX_CALLS, retries=False, **tls_args)

    def post(self, verb: str, message: object) -> bytes:
        body = msgspec.json.encode(message)
        deadline = time.monotonic() + self._timeout
        path, timeout = f"{self._path}/{verb}", urllib3.Timeout(total=self._timeout)
        try:
            response = self._pool.urlopen(
                "POST", path, body, _HEADERS, redirect=False, timeout=timeout, preload_content=False
            )
            try:
                return _read_body(response, deadline)
            except BaseException:
                response.close()
                raise
            finally:
                response.release_conn()
        except urllib3.exceptions.NewConnectionError:
            raise ExtenderUnavailable("it cannot be reached") from None
        except (urllib3.exceptions.TimeoutError, TimeoutError):
            raise ExtenderUnavailable(f"it did not answer within {self._timeout:g} s") from None
        except urllib3.exceptions.SSLError as error:
            raise ExtenderUnavailable(f"TLS failed: {error}") from None
        except (urllib3.exceptions.HTTPError, OSError):
            raise ExtenderUnavailable("the connection broke") from None


def _read_body(response: urllib3.BaseHTTPResponse, deadline: float) -> bytes:
    """Read in chunks and check the deadline, because urllib3 restarts its timeout whenever data arrives."""
    if response.status != 200:
        raise ExtenderUnavailable(f"it answered with the HTTP status {response.status}")
    body = bytearray()
    while chunk := response.read1(_CHUNK_BYTES):
        body += chunk
        if len(body) > _MAX_RESPONSE_MB * 2**20:
            raise ExtenderUnavailable(f"its response is larger than {_MAX_RESPONSE_MB} MB")
        if time.monotonic() > deadline:
            raise TimeoutError
    return bytes(body)


def _create_ssl_context(ca_file: str | None, cert_file: str | None, key_file: str | None) -> ssl.SSLContext:
    try:
        context = ssl.create_default_context(cafile=ca_file)
        if cert_file:
            # The empty password stops OpenSSL from prompting on the terminal.
            context.load_cert_chain(cert_file, key_file, password="")
    except OSError as error:
        files = ", ".join(filter(None, (ca_file, cert_file, key_file)))
        raise ValueError(f"cannot use {files}: {error.strerror or error}") from None
    return context
