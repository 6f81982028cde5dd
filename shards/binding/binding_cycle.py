"""Runs the reserve, permit, pre-bind and bind plugins for one plan (the hosts chosen for a request)."""

import logging
import threading
import time
from collections.abc import Callable
from types import MappingProxyType

from shardsched.engine.framework.profile import Framework, applicable_plugins, call_plugin, plugin_name
from shardsched.engine.plugins.extension_points import Binding, Permit, Reject, Reserve, Wait
from shardsched.model.decision import Failed, FunnelStep, Refused
from shardsched.model.errors import ErrorCode, PluginFailed, escape_surrogates
from shardsched.model.hosts.plan import Plan

LOG = logging.getLogger(__name__)

_FIRST_PAUSE_SECONDS = 0.01
_LONGEST_PAUSE_SECONDS = 0.25


class BindingInterrupted(Exception):
    """Raised if the deadline has passed, or if the plan's claims have expired or been released."""


class BindingCycle:
    """One attempt to bind one plan. Each step returns the refusal or failure that ends the attempt, or None."""

    def __init__(self, shard: str, framework: Framework, plan: Plan) -> None:
        request = plan.request
        nodes = {name: selection.node for name, selection in zip(request.instances, plan.selections, strict=True)}
        self.plan = plan
        self.claims_lost = threading.Event()  # `ClaimRenewer` sets this if it cannot renew the plan's claims.
        self._shard, self._binding = shard, Binding(request, MappingProxyType(nodes))
        self._reserve_plugins = applicable_plugins(framework.reserves, request)
        self._permit_plugins = applicable_plugins(framework.permits, request)
        self._bind_steps: list[tuple[object, Callable[[Binding], Reject | None]]] = [
            *((plugin, plugin.pre_bind) for plugin in applicable_plugins(framework.pre_binds, request)),
            *((plugin, plugin.bind) for plugin in applicable_plugins(framework.binds, request)),
        ]
        self._plugins_to_unreserve: list[Reserve] = []

    @property
    def may_block(self) -> bool:
        """True if there are permit or bind plugins to run, which may block."""
        return bool(self._permit_plugins or self._bind_steps)

    def reserve(self) -> Refused | None:
        for plugin in self._reserve_plugins:
            self._plugins_to_unreserve.append(plugin)
            if rejected := call_plugin(plugin, plugin.reserve, self._binding, returns=Reject | None):
                return self._refusal(plugin, rejected.reason)
        return None

    def unreserve(self) -> None:
        while self._plugins_to_unreserve:
            plugin = self._plugins_to_unreserve.pop()
            try:
                call_plugin(plugin, plugin.unreserve, self._binding)
            except PluginFailed as error:
                LOG.exception("Request %r: %s", self.plan.request.id, error)

    def permit_and_bind(self, deadline: float) -> Refused | Failed | None:
        """Run the blocking plugins, until `deadline` on the monotonic clock. Raises BindingInterrupted."""
        try:
            if outcome := self._await_permits(deadline):
                return outcome
            for plugin, step in self._bind_steps:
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
        started, pause, undecided_plugins = time.monotonic(), _FIRST_PAUSE_SECONDS, self._permit_plugins
        while True:
            waits: list[tuple[Permit, Wait]] = []
            for plugin in undecided_plugins:
                result = call_plugin(plugin, plugin.permit, self._binding, returns=Reject | Wait | None)
                if isinstance(result, Reject):
                    return self._refusal(plugin, result.reason)
                if result:
                    waits.append((plugin, result))
            if not waits:
                return None
            # Each wait has a timeout that counts from the first poll, so the shortest one expires first.
            plugin, wait = min(waits, key=lambda each: each[1].seconds)
            now = time.monotonic()
            if now >= started + wait.seconds:
                return self._refusal(plugin, f"after a wait of {wait.seconds:g} s, {wait.reason}")
            if now >= deadline:
                message = f"{plugin_name(plugin)} was still waiting at the request's deadline: {wait.reason}"
                return Failed(ErrorCode.DEADLINE_EXCEEDED, escape_surrogates(message), self._shard)
            if self.claims_lost.wait(min(pause, started + wait.seconds - now, deadline - now)):
                raise BindingInterrupted
            undecided_plugins = [permit for permit, _ in waits]
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)

    def _refusal(self, plugin: object, reason: str) -> Refused:
        name, instances = plugin_name(plugin), self.plan.request.instances
        message = f"{name} rejected the hosts that shard {self._shard} picked for {instances[0]}: {reason}"
        # A refusal's funnel lists how many hosts were left after each step.
        host_count = len({selection.node.id for selection in self.plan.selections})
        funnel = FunnelStep("picked", host_count), FunnelStep(name, 0)
        return Refused(shard=self._shard, message=escape_surrogates(message), funnel=funnel)
