"""Whether a host can take a guest as well as those that are on their way to it, in whichever order they arrive."""

from collections.abc import Iterable, Sequence
from itertools import permutations
from typing import NamedTuple

from msgspec.structs import replace

from shardsched.engine.numa.guest.fit import admitted
from shardsched.model.fleet import NodeUsage
from shardsched.model.numa.guest import DeviceProviders, Guest, HostNumaReport, read_guest, read_report

_MOST_IN_EVERY_ORDER = 4


class PendingGuests(NamedTuple):
    """A node's last report, and how many of each guest it has been given since. Both are as they are stored."""

    report: str
    coming: tuple[tuple[str, int], ...]

    @classmethod
    def of(cls, usage: NodeUsage) -> "PendingGuests":
        return cls(usage.numa_report, usage.numa.guests)


def lack(prospect: PendingGuests, guest: Guest) -> str | None:
    """Why the host might fail to build this guest, or one that is on its way, as the end of a sentence about it."""
    report = read_report(prospect.report)
    coming = _still_to_fit(report, prospect)
    for order in _orders([*coming, guest]):
        state = report
        for each in order:
            if isinstance(after := admitted(state, each), str):
                return f"{after}, counting {len(coming)} in flight" if coming else after
            state = after
    return None


def with_providers(prospect: PendingGuests, guest: Guest, offered: Sequence[DeviceProviders]) -> Guest:
    """With the first of Placement's offers that suits all of the guest, or failing that its devices."""
    bound = [replace(guest, providers=providers) for providers in offered]
    suited = (each for each in bound if not lack(prospect, each))
    supplied = (each for each in bound if not lack(prospect, replace(each, cells=())))
    return next(suited, None) or next(supplied, None) or next(iter(bound), guest)


def _still_to_fit(report: HostNumaReport, prospect: PendingGuests) -> list[Guest]:
    """One that does not fit even now is in the report already, or was forced on the host and will fail."""
    guests = []
    for text, count in prospect.coming:
        for guest in [read_guest(text)] * count:
            if not isinstance(after := admitted(report, guest), str):
                report = after
                guests.append(guest)
    return guests


def _orders(guests: Sequence[Guest]) -> Iterable[Sequence[Guest]]:
    """The given one is first. Of many guests, each kind is tried at the front and at the back."""
    if len(guests) <= _MOST_IN_EVERY_ORDER:
        return dict.fromkeys(permutations(guests))
    ends = ((kind, end) for kind in dict.fromkeys(guests) for end in (False, True))
    moved = (tuple(sorted(guests, key=kind.__eq__, reverse=end)) for kind, end in ends)
    return dict.fromkeys((tuple(guests), *moved))
