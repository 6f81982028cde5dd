"""Runs instant queries on Prometheus. Redirects and proxies are not used, so only the given URL is contacted."""

import base64
import math
from typing import Final
from urllib.parse import unquote_to_bytes, urlencode

import msgspec
import urllib3

from shardsched.model.errors import SchedulerError, quoted

_TIMEOUT_SECONDS: Final = 30


class QueryFailed(SchedulerError):
    """Raised when a query fails. The message never includes the URL, which may contain a password."""


class _Series(msgspec.Struct):
    metric: dict[str, str]
    value: tuple[float, str]  # The timestamp, and the number as text.


class _QueryData(msgspec.Struct):
    result: list[_Series] = []


class _Response(msgspec.Struct):
    status: str
    data: _QueryData = msgspec.field(default_factory=_QueryData)
    error: str = ""


def query(url: str, ca_file: str | None, expression: str, label: str) -> dict[str, float]:
    """Run a query, and return each series' number, keyed by the value of the series' `label`.

    If several series have the same key, the highest number is used. Negative and non-finite numbers are left out.
    """
    response = _post(url, ca_file, expression)
    try:
        parsed = msgspec.json.decode(response.data, type=_Response)
        pairs = [(series.metric.get(label), float(series.value[1])) for series in parsed.data.result]
    except (msgspec.DecodeError, ValueError):
        problem = "something other than an instant vector" if response.status == 200 else f"HTTP {response.status}"
        raise QueryFailed(f"Prometheus answered with {problem}") from None
    if parsed.status != "success":
        raise QueryFailed(f"Prometheus answered with the error {quoted(parsed.error)}")
    if pairs and not any(name for name, _ in pairs):
        raise QueryFailed(f"its series have no label named {label}")
    values: dict[str, float] = {}
    for name, value in pairs:
        if name and math.isfinite(value) and value >= values.get(name, 0):
            values[name] = value
    return values


def _post(url: str, ca_file: str | None, expression: str) -> urllib3.BaseHTTPResponse:
    # The credentials are removed from the URL before urllib3 parses it. If they contained a backslash, urllib3 would
    # take it for the end of the host name, and would quote the credentials in its error.
    scheme, _, rest = url.partition("://")
    credentials, _, location = rest.rpartition("@")
    address = f"{scheme}://{location.rstrip('/')}/api/v1/query"
    headers = {"Accept-Encoding": "gzip", "Content-Type": "application/x-www-form-urlencoded"}
    if credentials:
        headers["Authorization"] = f"Basic {base64.b64encode(unquote_to_bytes(credentials)).decode()}"
    body = urlencode({"query": expression, "timeout": _TIMEOUT_SECONDS})
    try:
        with urllib3.PoolManager(ca_certs=ca_file, retries=False, timeout=_TIMEOUT_SECONDS) as pool:
            return pool.urlopen("POST", address, redirect=False, body=body, headers=headers)
    except urllib3.exceptions.NewConnectionError:
        raise QueryFailed("Prometheus cannot be reached") from None
    except urllib3.exceptions.TimeoutError:
        raise QueryFailed(f"Prometheus did not answer within {_TIMEOUT_SECONDS} s") from None
    except urllib3.exceptions.SSLError as error:
        raise QueryFailed(f"TLS failed: {error}") from None
    except urllib3.exceptions.HTTPError:
        raise QueryFailed("the connection to Prometheus broke") from None
