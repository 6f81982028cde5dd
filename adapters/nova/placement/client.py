"""Placement's REST API, as far as a scheduler needs it."""

import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Final

import msgspec
from keystoneauth1 import exceptions
from requests import Response

from shardsched.adapters.nova import keystone
from shardsched.model.errors import SchedulerError, Unreachable

LOG = logging.getLogger(__name__)

# The conductor claims alternates at the version that a Selection names, and this is the one that Nova's own has.
MICROVERSION: Final = "1.36"

_CHECK_SECONDS = 10.0
_PROVIDER = re.compile(r"provider '?([0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12})")

# A provider's uuid to the amount of each resource class.
Shares = Mapping[str, Mapping[str, int]]


@dataclass(frozen=True)
class Claim:
    """All that one consumer is to hold. `generation` is the one last read, or None for a new consumer."""

    consumer: str
    shares: Shares
    project: str
    user: str
    generation: int | None = None


@dataclass(frozen=True)
class Holdings:
    shares: Shares
    generation: int | None


class Declined(SchedulerError):
    """Placement answered, and wrote nothing."""


class NoRoom(Declined):
    """A provider is full, smaller or gone. `provider` is its uuid, if Placement named it."""

    def __init__(self, provider: str | None) -> None:
        super().__init__("Placement had no room on the chosen host")
        self.provider = provider


class ConsumerChanged(Declined):
    """Some consumer is not at the generation that was sent."""


class ProviderBusy(Declined):
    """Other writers kept changing a provider. The same claim can be sent again."""


class Placement:
    """Every method raises Unreachable when no answer came. A write may then have happened, or may yet."""

    def __init__(self, options: Mapping[str, str]) -> None:
        self._api = keystone.connect("placement", "placement", options)

    def check(self, timeout: float = _CHECK_SECONDS) -> None:
        """Raises unless Placement answers and accepts our credentials."""
        self._read("/resource_classes/VCPU", timeout)

    def holdings(self, consumer: str, timeout: float) -> Holdings:
        found = self._read(f"/allocations/{consumer}", timeout)
        shares = {provider: share["resources"] for provider, share in found["allocations"].items()}
        return Holdings(shares, found.get("consumer_generation"))

    def candidates(self, query: str, timeout: float) -> Any:
        return self._read(f"/allocation_candidates?{query}", timeout)

    def find(self, path: str, timeout: float) -> Any:
        """None if there is no such thing."""
        response = self._send("GET", path, timeout)
        return None if response.status_code == 404 else _body_of(response)

    def write(self, claims: Sequence[Claim], timeout: float, request_id: str | None = None) -> None:
        """All or none. Raises Declined."""
        body = {
            claim.consumer: {
                "allocations": {provider: {"resources": amounts} for provider, amounts in claim.shares.items()},
                "project_id": claim.project,
                "user_id": claim.user,
                "consumer_generation": claim.generation,
            }
            for claim in claims
        }
        response = self._send("POST", "/allocations", timeout, msgspec.json.encode(body), request_id)
        if response.status_code == 204:
            return
        code, detail = _error_in(response)
        if "consumer generation conflict" in detail:
            raise ConsumerChanged("another writer kept changing the instance's allocations in Placement")
        if code == "placement.concurrent_update":
            raise ProviderBusy("other writers kept changing the chosen host in Placement")
        provider = _PROVIDER.search(detail)
        if response.status_code == 409 or (response.status_code == 400 and provider):
            raise NoRoom(provider[1] if provider else None)
        raise _declined(response)

    def _read(self, path: str, timeout: float) -> Any:
        return _body_of(self._send("GET", path, timeout))

    def _send(
        self, method: str, path: str, timeout: float, body: bytes | None = None, request_id: str | None = None
    ) -> Response:
        headers = {"Accept": "application/json", "OpenStack-API-Version": f"placement {MICROVERSION}"}
        if body:
            headers["Content-Type"] = "application/json"
        try:
            response: Response = self._api.request(
                path,
                method,
                data=body,
                headers=headers,
                global_request_id=request_id,
                timeout=min(timeout, self._api.session.timeout or timeout),
                log=False,
            )
        except exceptions.ClientException as error:
            # The library's text names addresses, which are for the operator, not for the tenant who sees the fault.
            LOG.warning("A call to Placement failed: %s", error)
            if isinstance(error, exceptions.HTTPClientError | exceptions.AuthPluginException):
                raise Declined("Keystone refused the credentials in [placement]") from None
            raise Unreachable(f"Placement did not answer ({type(error).__name__})") from None
        if response.status_code >= 500:
            raise Unreachable(f"Placement failed with status {response.status_code}")
        return response


def _body_of(response: Response) -> Any:
    if response.status_code != 200:
        raise _declined(response)
    try:
        return msgspec.json.decode(response.content)
    except msgspec.DecodeError:
        raise Declined("Placement's answer is not JSON; check [placement] in nova.conf") from None


def _error_in(response: Response) -> tuple[str, str]:
    try:
        error = msgspec.json.decode(response.content)["errors"][0]
        return str(error.get("code")), " ".join(str(error["detail"]).split())
    except (msgspec.DecodeError, LookupError, TypeError, AttributeError):
        return "", ""


def _declined(response: Response) -> Declined:
    LOG.warning("Placement answered %d: %s", response.status_code, _error_in(response)[1])
    if response.status_code in (401, 403):
        return Declined(f"Placement refused the credentials in [placement] with status {response.status_code}")
    return Declined(f"Placement refused the request with status {response.status_code}; see the scheduler's log")
