"""Booking under `[router] nova_protocol`, where our own ledger is the only record."""

from collections.abc import Callable, Sequence

from msgspec.structs import replace

from shardsched.adapters.nova.mirror.cloud_lookups import LedgerCloud
from shardsched.adapters.nova.request_spec.cloud import Unsupported
from shardsched.adapters.nova.request_spec.translation import Translation, translate
from shardsched.adapters.nova.rpc.selections import Choice
from shardsched.adapters.nova.scheduling.destination_selector import Call, Lost
from shardsched.api.validation.runtime_classes import RuntimeClasses
from shardsched.conf.settings import NovaRequestSettings
from shardsched.db.claims.holds import Hold
from shardsched.db.ledger import Ledger


class LedgerBackend:
    def __init__(self, ledger: Ledger, classes: Callable[[], RuntimeClasses]) -> None:
        self._ledger, self._classes = ledger, classes
        self._cloud = LedgerCloud(ledger, kept_seconds=0)

    def aggregates_changed(self) -> None:
        """The ledger's aggregates are not Nova's."""

    def translate(self, call: Call) -> Translation:
        # The whole fleet is one cell.
        spec = replace(call.spec, requested_destination=replace(call.spec.requested_destination, cell=None))
        translation = translate(
            spec,
            call.instances,
            request_id=call.request_id,
            cloud=self._cloud,
            switches=NovaRequestSettings(),
            runtime_classes=self._classes(),
        )
        if translation.terms.guest or "PCPU" in translation.request.resources:
            raise Unsupported("NUMATopologyFilter and PciPassthroughFilter need computes' reports, and so Nova mode")
        if translation.queries:
            raise Unsupported("the request has groups of resources, which need Placement and so Nova mode")
        return translation

    def catch_up(self, deadline: float) -> str:
        return ""

    def vet(self, call: Call, translation: Translation, held: Sequence[Hold]) -> Sequence[Hold]:
        return held

    def claim(self, call: Call, translation: Translation, held: Sequence[Hold]) -> Sequence[Choice]:
        if self._ledger.holds.confirm([translation.request]) != [True]:
            raise Lost(())
        allocations = translation.allocations([each.node.uuid for each in held])
        return [Choice(each.node, allocation) for each, allocation in zip(held, allocations, strict=True)]
