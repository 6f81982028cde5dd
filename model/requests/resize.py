"""What a worker needs to know to decide a resize, move or reschedule of a placed instance."""

from collections.abc import Mapping
from typing import Final, Literal

import msgspec

ChangeKind = Literal["resize", "move", "reschedule"]
ConfirmOrRevert = Literal["confirm", "revert"]

OPERATIONS: Final = ("resize", "move", "reschedule", "confirm", "revert")


class InstanceChange(msgspec.Struct, frozen=True, omit_defaults=True):
    """Marks a request for one instance as a change to its existing claim. Callers and files cannot set it.

    The request is scheduled like a new request, but never in a batch. During the search, the resources of the existing
    claim count as free. The request's `host` and `exclude` say where the instance may go this time.
    """

    kind: ChangeKind
    digest: str  # A digest of the arguments of the resize, move or reschedule call, except for the call's `id`.
    claim_digest: str  # The claim's digest when the router read it. The change commits only if this is unchanged.
    node_id: int = msgspec.field(name="node")  # The node that the instance is on now.
    current_host: str = msgspec.field(name="host")
    current_resources: dict[str, int] = msgspec.field(name="charge")
    assignment: str | None  # The instance's current `Assignment`, encoded.
    new_shape: str = msgspec.field(name="shape")  # The new `Request.shape` (the request as JSON) to store in the claim.
    growth: dict[str, int] = {}  # How far the new size exceeds the old size. Only the growth counts against a quota.
    is_resized: bool = False  # True if the instance's resources, flavor, pools or devices change.
    is_in_place: bool = False  # True if the instance stays on its host.
    # True if the instance stays on its host and needs only what it already has, so no host rule can refuse the change.
    only_shrinks: bool = msgspec.field(default=False, name="shrinks")
    alternates: tuple[str, ...] = ()  # The hosts to try first, if they still pass the filters.
    lease: int | None = None  # Seconds until the new claim expires.

    def has_enough(self, resource_class: str) -> bool:
        """Return whether the instance stays on its host and needs no more of the resource class than it has there."""
        return self.is_in_place and resource_class not in self.growth


def growth(before: Mapping[str, int], after: Mapping[str, int]) -> dict[str, int]:
    return {name: extra for name, amount in after.items() if (extra := amount - before.get(name, 0)) > 0}
