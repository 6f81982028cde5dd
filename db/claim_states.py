"""The life cycle of a claim, which is the record that an instance uses capacity on a node.

    schedule, adopt -----------------------------------------------> PLACED
    schedule with a lease --> LEASED --confirm---------------------> PLACED
    move -------------------> TARGET --confirm (frees the source)--> PLACED
    an adapter's request ---> HELD ----confirm---------------------> PLACED

An adapter is a front end for another system, such as Nova. LEASED, TARGET and HELD claims have `expires_at`, and
`expiry.sweep` deletes a claim that is not confirmed by then. While the permit and bind plugins run, a new claim is
also marked as provisional, whatever its state. If the worker stops renewing a provisional claim, the same sweep deletes
it. `release` deletes an instance's claims in every state.

When shardsched replaces nova-scheduler, a sync service copies Nova's state into the database. Only that service writes
ON_OLD_HOST claims. In this mode, confirming a HELD claim leaves it HELD but clears `expires_at`, and the sync service
ends the claim later. The sweep leaves HELD claims alone, because an expired one may already have an allocation in
Placement, and deleting the claim would then free capacity that is in use.
"""

from enum import StrEnum
from typing import Final

# An instance can have several claims, each in a different slot. The primary key of a claim is (instance, slot), so an
# instance cannot be placed twice.
MAIN_SLOT: Final = ""  # The slot of an instance's current placement.
TARGET_SLOT: Final = "target"  # The slot of a move's destination.


class ClaimState(StrEnum):
    # A hold: capacity that is reserved while an adapter allocates it in another system, such as Placement.
    HELD = "held"
    PLACED = "placed"
    # Placed, but deleted at `expires_at` unless it is confirmed by then.
    LEASED = "leased"
    # The destination of a move.
    TARGET = "target"
    # Capacity that is still allocated on a host that the instance has left.
    ON_OLD_HOST = "left"
