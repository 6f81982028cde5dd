"""The claim backend that answers Nova's RPC API without a Nova cloud, for `[router] nova_protocol`.

It records claims only in the ledger (shardsched's database), because there is no Placement.
"""

from collections.abc import Callable, Sequence

from msgspec.structs import replace

from shardsched.adapters.nova.mirror.cloud_lookups import LedgerCloud
from shardsched.adapters.nova.refusals import Unsupported
from shardsched.adapters.nova.request_spec.translation import Translation, translate
from shardsched.adapters.nova.scheduling.destination_selector import NodesUnusable, SelectCall
from shardsched.adapters.nova.scheduling.selections import NodeSelection
from shardsched.api.validation.runtime_classes import RuntimeClasses
from shardsched.conf.settings import NovaRequestSettings
from shardsched.db.claims.holds import Hold
from shardsched.db.ledger import Ledger
from shardsched.model.reports.history import Operation
from shardsched.model.requests.request import Request


class LedgerBackend:
    def __init__(self, ledger: Ledger, runtime_classes: Callable[[], RuntimeClasses]) -> None:
        self._ledger, self._runtime_classes = ledger, runtime_classes
        self._cloud = LedgerCloud(ledger, cache_seconds=0)

    def aggregates_changed(self) -> None:
        """Do nothing, because the ledger's aggregates do not come from Nova."""

    def translate(self, call: SelectCall) -> Translation:
        # Without a Nova cloud the fleet has no cells, so the requested cell is ignored.
        spec = replace(call.spec, requested_destination=replace(call.spec.requested_destination, cell=None))
        cloud, settings, classes = self._cloud, NovaRequestSettings(), self._runtime_classes()
        translation = translate(
            spec, call.instances, request_id=call.request_id, cloud=cloud, settings=settings, runtime_classes=classes
        )
        # `guest` is set if the server has NUMA or PCI needs.
        if translation.overrides.guest or "PCPU" in translation.request.resources:
            filters = "NUMATopologyFilter and PciPassthroughFilter"
            raise Unsupported(f"{filters} need the computes' reports, which only Nova mode has")
        if translation.overrides.provider_queries:
            raise Unsupported("the request has granular request groups, which need Placement and therefore Nova mode")
        return translation

    def identify_move(self, call: SelectCall, request: Request, move: Operation) -> Operation:
        """Return `move` unchanged. Only Nova's databases could show which kind of move the call is for."""
        return move

    def wait_for_sync(self, deadline: float, *, is_quick_pass: bool) -> str:
        """Return "" (no unreadable cells) without waiting, because there are no Nova databases to copy from."""
        return ""

    def check_hosts(self, call: SelectCall, translation: Translation, holds: Sequence[Hold]) -> Sequence[Hold]:
        return holds

    def claim(self, call: SelectCall, translation: Translation, holds: Sequence[Hold]) -> Sequence[NodeSelection]:
        if self._ledger.holds.confirm([translation.request]) != [True]:
            # A hold (temporary claim) is gone. No node is at fault, so the retry excludes none.
            raise NodesUnusable(())
        return [NodeSelection(hold.node, translation.allocation_request(hold.node.uuid, ())) for hold in holds]
