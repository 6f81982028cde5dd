"""Checks that a host can build a new guest (a Nova instance) together with its in-flight guests.

A guest is in flight if it has been placed on the host, but the host's NUMA report may not count it yet. The builds may
reach the host in any order.
"""

from collections.abc import Iterable, Sequence
from itertools import permutations
from typing import NamedTuple

from shardsched.engine.numa.guest.fit import fit_guest
from shardsched.model.hosts.fleet import NodeUsage
from shardsched.model.numa.guest import Guest, HostNumaReport, read_guest, read_report
from shardsched.model.text.phrases import plural

_MAX_GUESTS_FOR_ALL_ORDERS = 4


class ReportWithInFlightGuests(NamedTuple):
    """A node's last NUMA report, and the guests that have been placed on the node since."""

    report: str  # As JSON.
    in_flight: tuple[tuple[str, int], ...]  # Each distinct guest as JSON, with its count.

    @classmethod
    def of(cls, usage: NodeUsage) -> "ReportWithInFlightGuests":
        return cls(usage.numa_report, usage.numa.guests)


def failure_reason(host_state: ReportWithInFlightGuests, guest: Guest) -> str | None:
    """Return why the host might fail to build this guest or an in-flight guest, or None if every guest fits."""
    report = read_report(host_state.report)
    in_flight = _guests_that_fit(report, host_state)
    for order in _arrival_orders([*in_flight, guest]):
        report_so_far = report
        for next_guest in order:
            result = fit_guest(report_so_far, next_guest)  # The updated report, or why the guest does not fit.
            if isinstance(result, str):
                return f"{result}, counting {plural(len(in_flight), 'unreported instance')}" if in_flight else result
            report_so_far = result
    return None


def _guests_that_fit(report: HostNumaReport, host_state: ReportWithInFlightGuests) -> list[Guest]:
    """Return the in-flight guests that fit in the free resources that the report shows.

    If a guest does not fit, either the report already counts that guest, or the guest was forced onto the host and its
    build will fail.
    """
    guests = []
    for text, count in host_state.in_flight:
        guest = read_guest(text)
        for _ in range(count):
            if not isinstance(result := fit_guest(report, guest), str):
                report = result
                guests.append(guest)
    return guests


def _arrival_orders(guests: Sequence[Guest]) -> Iterable[Sequence[Guest]]:
    """Return the arrival orders to check, starting with the given order.

    If there are only a few guests, return every order. Otherwise add two orders for each distinct guest: one that
    starts with that guest, and one that ends with it.
    """
    if len(guests) <= _MAX_GUESTS_FOR_ALL_ORDERS:
        return dict.fromkeys(permutations(guests))
    # The sort moves the copies of one guest to the end, or to the start when it is reversed.
    reordered = (
        tuple(sorted(guests, key=guest.__eq__, reverse=goes_first))
        for guest in dict.fromkeys(guests)
        for goes_first in (False, True)
    )
    return dict.fromkeys((tuple(guests), *reordered))
