"""Tracks which parts of the mirror may be out of date."""

from dataclasses import dataclass, field


@dataclass
class DirtySet:
    """The uuids that changed in the cloud and are not yet written to the ledger. A failed sync pass keeps them.

    `gauges` lists the nodes whose gauges may have changed even if nothing else did.
    """

    nodes: set[str] = field(default_factory=set)
    gauges: set[str] = field(default_factory=set)
    instances: set[str] = field(default_factory=set)
    aggregates: bool = False
    everything: bool = True
