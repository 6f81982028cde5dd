"""Client for the parts of Placement's REST API that the scheduler uses."""

import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Final

import msgspec
from keystoneauth1 import exceptions
from requests import Response

from shardsched.adapters.nova.auth import keystone
from shardsched.model.errors import SchedulerError, Unreachable

LOG = logging.getLogger(__name__)

# The same microversion as nova-scheduler. It is sent in each Selection, and the conductor claims alternates with it.
MICROVERSION: Final = "1.36"

_CHECK_TIMEOUT_SECONDS = 10.0
_PROVIDER_UUID = re.compile(r"provider '?([0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12})")

# The amount of each resource class, by resource provider uuid.
AmountsByProvider = Mapping[str, Mapping[str, int]]


@dataclass(frozen=True)
class AllocationWrite:
    consumer: str
    amounts_by_provider: AmountsByProvider  # All of the consumer's allocations.
    project: str
    user: str
    generation: int | None = None  # The consumer's last known generation, or None for a new consumer.


@dataclass(frozen=True)
class ConsumerAllocations:
    amounts_by_provider: AmountsByProvider
    generation: int | None


class PlacementRejected(SchedulerError):
    """Raised when Placement rejects a request, which means that it wrote nothing."""


class NoCapacity(PlacementRejected):
    """Raised when a resource provider is full, has shrunk or is deleted. `provider` is its uuid, if known."""

    def __init__(self, provider: str | None) -> None:
        super().__init__("Placement had no free capacity on the chosen host")
        self.provider = provider


class ConsumerChanged(PlacementRejected):
    """Raised when a consumer's generation differs from the generation that was sent."""


class ProviderBusy(PlacementRejected):
    """Raised when concurrent writers keep changing a resource provider. The same write can be retried."""


class PlacementClient:
    """Methods raise Unreachable if Placement returns a 5xx or does not respond. A write's outcome is then unknown."""

    def __init__(self, options: Mapping[str, str]) -> None:
        self._api = keystone.connect("placement", "placement", options)

    def check(self, timeout: float = _CHECK_TIMEOUT_SECONDS) -> None:
        """Raise an error unless Placement responds and accepts the credentials."""
        self._get("/resource_classes/VCPU", timeout)

    def get_allocations(self, consumer: str, timeout: float) -> ConsumerAllocations:
        body = self._get(f"/allocations/{consumer}", timeout)
        return ConsumerAllocations(amounts_of(body), body.get("consumer_generation"))

    def get_or_none(self, path: str, timeout: float) -> Any:
        """GET a path, and return None for a 404."""
        response = self._send("GET", path, timeout)
        return None if response.status_code == 404 else _parse_body(response)

    def write(self, claims: Sequence[AllocationWrite], timeout: float, request_id: str | None) -> None:
        """Write all of the allocations atomically. Raises PlacementRejected."""
        body = {
            claim.consumer: {
                "allocations": as_allocations(claim.amounts_by_provider),
                "project_id": claim.project,
                "user_id": claim.user,
                "consumer_generation": claim.generation,
            }
            for claim in claims
        }
        response = self._send("POST", "/allocations", timeout, msgspec.json.encode(body), request_id)
        if response.status_code == 204:
            return
        code, detail = _parse_error(response)
        if "consumer generation conflict" in detail:
            raise ConsumerChanged("another writer kept changing the instance's allocations in Placement")
        if code == "placement.concurrent_update":
            raise ProviderBusy("other writers kept changing the chosen host in Placement")
        provider = _PROVIDER_UUID.search(detail)
        if response.status_code == 409 or (response.status_code == 400 and provider):
            raise NoCapacity(provider[1] if provider else None)
        raise _to_rejection(response)

    def _get(self, path: str, timeout: float) -> Any:
        return _parse_body(self._send("GET", path, timeout))

    def _send(
        self, method: str, path: str, timeout: float, body: bytes | None = None, request_id: str | None = None
    ) -> Response:
        headers = {"Accept": "application/json", "OpenStack-API-Version": f"placement {MICROVERSION}"}
        if body:
            headers["Content-Type"] = "application/json"
        timeout = min(timeout, self._api.session.timeout or timeout)
        try:
            response: Response = self._api.request(
                path, method, data=body, headers=headers, global_request_id=request_id, timeout=timeout, log=False
            )
        except exceptions.ClientException as error:
            # The library's message contains addresses, so it goes only to the log. The tenant sees the raised error.
            LOG.warning("A call to Placement failed: %s", error)
            if mistake := keystone.describe_mistake("placement", self._api, error):
                raise PlacementRejected(mistake) from None
            raise Unreachable(f"Placement did not answer ({type(error).__name__})") from None
        if response.status_code >= 500:
            raise Unreachable(f"Placement failed with status {response.status_code}")
        return response


def amounts_of(body: Mapping[str, Any]) -> AmountsByProvider:
    return {provider: allocation["resources"] for provider, allocation in body["allocations"].items()}


def as_allocations(amounts_by_provider: AmountsByProvider) -> dict[str, Any]:
    return {provider: {"resources": amounts} for provider, amounts in amounts_by_provider.items()}


def _parse_body(response: Response) -> Any:
    if response.status_code != 200:
        raise _to_rejection(response)
    try:
        return msgspec.json.decode(response.content)
    except msgspec.DecodeError:
        raise PlacementRejected("Placement's response is not JSON; check [placement] in nova.conf") from None


def _parse_error(response: Response) -> tuple[str, str]:
    try:
        error = msgspec.json.decode(response.content)["errors"][0]
        return str(error.get("code")), " ".join(str(error["detail"]).split())
    except (msgspec.DecodeError, LookupError, TypeError, AttributeError):
        return "", ""


def _to_rejection(response: Response) -> PlacementRejected:
    status = response.status_code
    LOG.warning("Placement answered %d: %s", status, _parse_error(response)[1])
    if status in (401, 403):
        return PlacementRejected(f"Placement refused the credentials in [placement] with status {status}")
    return PlacementRejected(f"Placement refused the request with status {status}; see the scheduler's log")
