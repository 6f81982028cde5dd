"""Runs the reserve, permit, pre-bind and bind plugins for one plan."""

import logging
import threading
import time
from collections.abc import Callable
from types import MappingProxyType

from shardsched.engine.framework.profile import Framework, applicable_plugins, call_plugin, plugin_name
from shardsched.engine.plugins.extension_points import Binding, Permit, Reject, Reserve, Wait
from shardsched.model.decision import Failed, FunnelStep, Refused
from shardsched.model.errors import ErrorCode, PluginFailed
from shardsched.model.hosts.fleet import Plan

LOG = logging.getLogger(__name__)

_FIRST_PAUSE_SECONDS = 0.01
_LONGEST_PAUSE_SECONDS = 0.25


class BindingInterrupted(Exception):
    """Raised when the provisional claims have expired or been released, so that no further plugin runs."""


class BindingCycle:
    """One attempt to bind one plan. Each step returns the refusal or failure that ends the attempt, or None."""

    def __init__(self, shard: str, framework: Framework, plan: Plan) -> None:
        request = plan.request
        nodes = {name: selection.node for name, selection in zip(request.instances, plan.selections, strict=True)}
        self.plan = plan
        self.claims_lost = threading.Event()
        self._shard, self._binding = shard, Binding(request, MappingProxyType(nodes))
        self._reserves = applicable_plugins(framework.reserves, request)
        self._permits = applicable_plugins(framework.permits, request)
        self._binds: list[tuple[object, Callable[[Binding], Reject | None]]] = [
            *((plugin, plugin.pre_bind) for plugin in applicable_plugins(framework.pre_binds, request)),
            *((plugin, plugin.bind) for plugin in applicable_plugins(framework.binds, request)),
        ]
        self._reserved: list[Reserve] = []

    @property
    def may_block(self) -> bool:
        """True if there are permit or bind plugins to run, which may block."""
        return bool(self._permits or self._binds)

    def reserve(self) -> Refused | None:
        for plugin in self._reserves:
            self._reserved.append(plugin)
            if rejected := call_plugin(plugin, plugin.reserve, self._binding, returns=Reject | None):
                return self._refusal(plugin, rejected.reason)
        return None

    def unreserve(self) -> None:
        while self._reserved:
            plugin = self._reserved.pop()
            try:
                call_plugin(plugin, plugin.unreserve, self._binding)
            except PluginFailed as error:
                LOG.exception("Request %r: %s", self.plan.request.id, error)

    def permit_and_bind(self, deadline: float) -> Refused | Failed | None:
        """Run the blocking plugins, until `deadline` on the monotonic clock. Raises BindingInterrupted."""
        try:
            if outcome := self._await_permits(deadline):
                return outcome
            for plugin, step in self._binds:
                if self.claims_lost.is_set() or time.monotonic() >= deadline:
                    raise BindingInterrupted
                if rejected := call_plugin(plugin, step, self._binding, returns=Reject | None):
                    return self._refusal(plugin, rejected.reason)
        except PluginFailed as error:
            LOG.exception("Request %r: %s", self.plan.request.id, error)
            return Failed.of(error, self._shard)
        return None

    def _await_permits(self, deadline: float) -> Refused | Failed | None:
        """Poll the permit plugins together, so that their waits overlap. A plugin that approves is not polled again."""
        started, pause, permits = time.monotonic(), _FIRST_PAUSE_SECONDS, self._permits
        while True:
            waits: list[tuple[Permit, Wait]] = []
            for plugin in permits:
                result = call_plugin(plugin, plugin.permit, self._binding, returns=Reject | Wait | None)
                if isinstance(result, Reject):
                    return self._refusal(plugin, result.reason)
                if result:
                    waits.append((plugin, result))
            if not waits:
                return None
            plugin, wait = min(waits, key=lambda each: each[1].seconds)
            now = time.monotonic()
            if now >= started + wait.seconds:
                return self._refusal(plugin, f"after a wait of {wait.seconds:g} s, {wait.reason}")
            if now >= deadline:
                message = f"{plugin_name(plugin)} was still waiting at the request's deadline: {wait.reason}"
                return Failed(ErrorCode.DEADLINE_EXCEEDED, message, self._shard)
            if self.claims_lost.wait(min(pause, started + wait.seconds - now, deadline - now)):
                raise BindingInterrupted
            permits = [permit for permit, _ in waits]
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)

    def _refusal(self, plugin: object, reason: str) -> Refused:
        name, instances = plugin_name(plugin), self.plan.request.instances
        message = f"{name} rejected the hosts that shard {self._shard} picked for {instances[0]}: {reason}"
        picked = len({selection.node.id for selection in self.plan.selections})
        return Refused(shard=self._shard, message=message, funnel=(FunnelStep("picked", picked), FunnelStep(name, 0)))
