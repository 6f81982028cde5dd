"""Changes to an instance that is placed: what a caller orders, and what the router makes of it for a worker."""

from collections.abc import Mapping
from typing import Final, Literal

import msgspec

ChangeKind = Literal["resize", "move", "reschedule"]
ConfirmOrRevert = Literal["confirm", "revert"]

OPERATIONS: Final = ("resize", "move", "reschedule", "confirm", "revert")


class Change(msgspec.Struct, frozen=True, omit_defaults=True):
    """Makes a request for one instance a change to the claim that it has. Callers and files cannot set it.

    Such a request is decided and claimed as any other, but alone, and with the present claim left out of account.
    Its `host` and `exclude` say where the instance may go this time.
    """

    kind: ChangeKind
    digest: str
    """Of the order, apart from its id."""

    basis: str
    """Stands for the claim as the router read it. The change is made only if the claim is still so."""

    node: int
    host: str
    charge: dict[str, int]
    assignment: str | None
    """Where the instance is, and what it takes there: amounts, and an encoded `Assignment`."""

    shape: str
    """The request that the instance will stand for afterwards."""

    growth: dict[str, int] = {}
    """What the new size has over the old one, which is all that a quota is asked for."""

    is_resized: bool = False
    stays: bool = False
    shrinks: bool = False
    """It stays where it is and asks for nothing more, so no rule that a host has come to break can refuse it."""

    alternates: tuple[str, ...] = ()
    """Hosts that come before all others, if they still pass."""

    lease: int | None = None
    """Seconds until the new claim lapses."""

    def has_enough(self, resource_class: str) -> bool:
        """Whether what the instance holds of the class will do, however full its host is."""
        return self.stays and resource_class not in self.growth


def growth(before: Mapping[str, int], after: Mapping[str, int]) -> dict[str, int]:
    return {name: more for name, amount in after.items() if (more := amount - before.get(name, 0)) > 0}
