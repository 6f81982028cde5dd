"""The life cycle of a claim.

    schedule, adopt -----------------------------------------------> PLACED
    schedule with a lease --> LEASED --confirm---------------------> PLACED
    move -------------------> TARGET --confirm (frees the source)--> PLACED
    an adapter's request ---> HELD ----confirm---------------------> PLACED

LEASED, TARGET and HELD have `expires_at`, and `expiry.sweep` deletes a claim that is not confirmed by then. A new claim
in any state is also provisional while permit and bind plugins run, and the same sweep deletes it if its worker stops
renewing it. `release` deletes an instance's claims in every state.

In Nova mode, only the sync service expires HELD claims, as Placement may have their allocations. It also writes LEFT.
"""

from enum import StrEnum
from typing import Final

# A native request always claims this slot, so the primary key stops an instance from being placed twice.
MAIN_SLOT: Final = ""
# The slot of a move's destination.
TARGET_SLOT: Final = "target"


class ClaimState(StrEnum):
    # Capacity that is kept while an adapter claims it in another system.
    HELD = "held"
    PLACED = "placed"
    # Placed until `expires_at`, unless it is confirmed.
    LEASED = "leased"
    # The destination of a move.
    TARGET = "target"
    # Capacity that is still allocated on a host that the instance has left.
    LEFT = "left"
