"""What plugins do with a plan: reserve, permit, pre-bind and bind."""

import logging
import threading
import time
from collections.abc import Callable
from types import MappingProxyType

from shardsched.engine.framework.extension_points import Binding, Permit, Reject, Reserve, Wait
from shardsched.engine.framework.profile import Framework, applying, name_of, run
from shardsched.model.decision import Failed, FunnelStep, Refused
from shardsched.model.errors import ErrorCode, PluginFailed
from shardsched.model.fleet import Plan

LOG = logging.getLogger(__name__)

_FIRST_PAUSE_SECONDS = 0.01
_LONGEST_PAUSE_SECONDS = 0.25


class Interrupted(Exception):
    """The room is no longer held, so no further plugin is run."""


class BindingCycle:
    """One try at one request. Each step gives the answer that ends the try, if any, and may raise PluginFailed."""

    def __init__(self, shard: str, lineup: Framework, plan: Plan) -> None:
        request = plan.request
        nodes = {instance: pick.node for instance, pick in zip(request.instances, plan.picks, strict=True)}
        self.plan = plan
        self.lost = threading.Event()
        self._shard, self._binding = shard, Binding(request, MappingProxyType(nodes))
        self._reserves = applying(lineup.reserves, request)
        self._permits = applying(lineup.permits, request)
        self._binds: list[tuple[object, Callable[[Binding], Reject | None]]] = [
            (each, each.pre_bind) for each in applying(lineup.pre_binds, request)
        ]
        self._binds += [(each, each.bind) for each in applying(lineup.binds, request)]
        self._reserved: list[Reserve] = []

    @property
    def is_slow(self) -> bool:
        """Whether `permit_and_bind` has anything to do."""
        return bool(self._permits or self._binds)

    def reserve(self) -> Refused | None:
        for plugin in self._reserves:
            self._reserved.append(plugin)
            if rejected := run(plugin, plugin.reserve, self._binding, gives=Reject | None):
                return self._refusal(plugin, rejected.reason)
        return None

    def undo(self) -> None:
        while self._reserved:
            plugin = self._reserved.pop()
            try:
                run(plugin, plugin.unreserve, self._binding)
            except PluginFailed as error:
                LOG.exception("Request %r: %s", self.plan.request.id, error)

    def permit_and_bind(self, deadline: float) -> Refused | Failed | None:
        """It blocks, but waits for no permit past `deadline` on the monotonic clock. Raises Interrupted."""
        if ending := self._await_permits(deadline):
            return ending
        for plugin, step in self._binds:
            if self.lost.is_set() or time.monotonic() >= deadline:
                raise Interrupted
            if rejected := run(plugin, step, self._binding, gives=Reject | None):
                return self._refusal(plugin, rejected.reason)
        return None

    def _await_permits(self, deadline: float) -> Refused | Failed | None:
        """All are asked in each turn, so their waits run side by side. One that has allowed is not asked again."""
        began, pause, permits = time.monotonic(), _FIRST_PAUSE_SECONDS, self._permits
        while True:
            waits: list[tuple[Permit, Wait]] = []
            for plugin in permits:
                ruling = run(plugin, plugin.permit, self._binding, gives=Reject | Wait | None)
                if isinstance(ruling, Reject):
                    return self._refusal(plugin, ruling.reason)
                if ruling:
                    waits.append((plugin, ruling))
            if not waits:
                return None
            plugin, wait = min(waits, key=lambda each: each[1].seconds)
            now = time.monotonic()
            if now >= began + wait.seconds:
                return self._refusal(plugin, f"after a wait of {wait.seconds:g} s, {wait.reason}")
            if now >= deadline:
                message = f"{name_of(plugin)} was still waiting at the request's deadline: {wait.reason}"
                return Failed(ErrorCode.DEADLINE_EXCEEDED, message, self._shard)
            if self.lost.wait(min(pause, began + wait.seconds - now, deadline - now)):
                raise Interrupted
            permits, pause = [each for each, _ in waits], min(2 * pause, _LONGEST_PAUSE_SECONDS)

    def _refusal(self, plugin: object, reason: str) -> Refused:
        name, instances = name_of(plugin), self.plan.request.instances
        message = f"{name} turned down the hosts that shard {self._shard} picked for {instances[0]}: {reason}"
        picked = len({pick.node.id for pick in self.plan.picks})
        return Refused(shard=self._shard, message=message, funnel=(FunnelStep("picked", picked), FunnelStep(name, 0)))
