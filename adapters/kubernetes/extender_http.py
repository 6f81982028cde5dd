"""Posting JSON to one extender. It follows no redirect and uses no proxy, so it reaches only the configured URL."""

import ssl
import time
from typing import Final, NamedTuple

import msgspec
import urllib3

CONNECTIONS: Final = 64
_LARGEST_ANSWER_MB: Final = 256
_CHUNK_BYTES: Final = 1 << 16


class Unanswered(Exception):
    """Its text reaches callers, so it has neither the URL nor anything of the answer's body."""


class TLS(NamedTuple):
    ca_file: str | None
    cert_file: str | None
    key_file: str | None


def check_url(url: str) -> str:
    """Raises ValueError, which does not quote it."""
    try:
        parts = urllib3.util.parse_url(url)
    except urllib3.exceptions.LocationParseError:
        parts = urllib3.util.Url()
    if parts.scheme not in ("http", "https") or not parts.host or parts.auth or parts.query or parts.fragment:
        raise ValueError("expected http://HOST:PORT/PATH or the same with https, and no user, password or query")
    return url


class Poster:
    def __init__(self, url: str, timeout: float, tls: TLS) -> None:
        self._path, self._timeout = (urllib3.util.parse_url(url).path or "").rstrip("/"), timeout
        secure = {"ssl_context": _context(tls)} if url.lower().startswith("https:") else {}
        self._pool = urllib3.connection_from_url(url, maxsize=2 * CONNECTIONS, retries=False, **secure)

    def post(self, verb: str, message: object) -> bytes:
        body, give_up_at = msgspec.json.encode(message), time.monotonic() + self._timeout
        try:
            response = self._pool.urlopen(
                "POST",
                f"{self._path}/{verb}",
                body,
                {"Content-Type": "application/json"},
                redirect=False,
                timeout=urllib3.Timeout(total=self._timeout),
                preload_content=False,
            )
            try:
                return _body(response, give_up_at)
            except BaseException:
                response.close()
                raise
            finally:
                response.release_conn()
        except urllib3.exceptions.NewConnectionError:
            raise Unanswered("it cannot be reached") from None
        except (urllib3.exceptions.TimeoutError, TimeoutError):
            raise Unanswered(f"it did not answer within {self._timeout:g} s") from None
        except urllib3.exceptions.SSLError as error:
            raise Unanswered(f"TLS failed: {error}") from None
        except (urllib3.exceptions.HTTPError, OSError):
            raise Unanswered("the connection broke") from None


def _body(response: urllib3.BaseHTTPResponse, give_up_at: float) -> bytes:
    """Read by pieces, since the library's timeout starts again with every byte that arrives."""
    if response.status != 200:
        raise Unanswered(f"it answered with the HTTP status {response.status}")
    body = bytearray()
    while piece := response.read1(_CHUNK_BYTES):
        body += piece
        if len(body) > _LARGEST_ANSWER_MB << 20:
            raise Unanswered(f"its answer is over {_LARGEST_ANSWER_MB} MB")
        if time.monotonic() > give_up_at:
            raise TimeoutError
    return bytes(body)


def _context(tls: TLS) -> ssl.SSLContext:
    try:
        context = ssl.create_default_context(cafile=tls.ca_file)
        if tls.cert_file:
            # The empty password stops OpenSSL from asking for one on the terminal.
            context.load_cert_chain(tls.cert_file, tls.key_file, password="")
    except OSError as error:
        raise ValueError(f"cannot use {', '.join(filter(None, tls))}: {error.strerror or error}") from None
    return context
