"""A kube-scheduler extender as a plugin: an HTTP service that filters hosts, scores them and binds instances."""

import logging
import re
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import msgspec

from shardsched.adapters.kubernetes import extender_messages as messages
from shardsched.adapters.kubernetes.extender_http import CONNECTIONS, TLS, Poster, Unanswered, check_url
from shardsched.engine.framework.extension_points import Advice, Binding, Reject
from shardsched.engine.framework.plugins import Plugin
from shardsched.model.errors import quoted
from shardsched.model.fleet import Node
from shardsched.model.plugins import Option, Rules
from shardsched.model.request import Request

LOG = logging.getLogger(__name__)

T = TypeVar("T")

_VERB = re.compile(r"[\w.~-]+(/[\w.~-]+)*", re.ASCII)
_LONGEST_REASON = 300
_SECONDS_BETWEEN_WARNINGS = 10.0


def _verb(text: str) -> None:
    if not _VERB.fullmatch(text):
        raise ValueError(f"expected the end of a URL's path, such as filter, got {quoted(text)}")


def _managed(items: Sequence[str]) -> dict[str, str]:
    """Each class, with its name in Kubernetes if one is given."""
    found = {name.strip(): alias.strip() for name, _, alias in (item.partition(":") for item in items)}
    for name in found:
        if not re.fullmatch(r"[A-Z0-9_]+", name):
            raise ValueError(f"expected CLASS or CLASS:NAME, such as VGPU:nvidia.com/gpu, got {quoted(name)}")
    return found


class ExtenderFailed(Exception):
    pass


class HTTPExtender(Plugin):
    options = (
        Option("extender_url", str, None, "The URL to which HTTPExtender appends its verbs.", check=check_url),
        Option("extender_filter_verb", str, None, "The verb that filters hosts, if any.", check=_verb),
        Option("extender_prioritize_verb", str, None, "The verb that scores hosts, if any.", check=_verb),
        Option("extender_bind_verb", str, None, "The verb that binds an instance to its host, if any.", check=_verb),
        Option("extender_weight", float, 1.0, "What the extender's best score, 10, adds to a host's."),
        Option("extender_timeout", float, 5.0, "Seconds that each call to the extender may take.", 0.001),
        Option(
            "extender_fail_open", bool, False, "Go on without the extender when it fails, rather than fail the request."
        ),
        Option("extender_node_cache_capable", bool, False, "Send the hosts' names, rather than whole Node objects."),
        Option(
            "extender_managed_resources",
            list,
            (),
            "Call the extender only for requests with one of these classes, each as CLASS or CLASS:KUBERNETES_NAME.",
            check=_managed,
        ),
        Option("extender_ca_file", str, None, "The certificates that vouch for the extender. Unset, the system's."),
        Option("extender_cert_file", str, None, "A client certificate to show the extender."),
        Option("extender_key_file", str, None, "The client certificate's key, if that is in a file of its own."),
    )

    def __init__(self, rules: Rules) -> None:
        super().__init__(rules)
        self._own: dict[str, Any] = {
            each.name.removeprefix("extender_"): self.settings[each.name] for each in self.options
        }
        own = self._own
        if not own["url"] or not (own["filter_verb"] or own["prioritize_verb"] or own["bind_verb"]):
            raise ValueError(
                "set extender_url, and at least one of extender_filter_verb, extender_prioritize_verb and "
                "extender_bind_verb"
            )
        self._poster = Poster(own["url"], own["timeout"], TLS(own["ca_file"], own["cert_file"], own["key_file"]))
        self._managed = _managed(own["managed_resources"])
        self._names = {name: alias for name, alias in self._managed.items() if alias}
        self._encoded: dict[str, tuple[Node, msgspec.Raw]] = {}
        self._advising, self._binding = threading.Semaphore(CONNECTIONS), threading.Semaphore(CONNECTIONS)
        self._next_warning = 0.0
        # It takes part only in the points that it has a verb for, so a filter alone costs no hold.
        if own["filter_verb"] or own["prioritize_verb"]:
            self.advise = self._advise
        if own["bind_verb"]:
            self.bind = self._bind

    def applies(self, request: Request) -> bool:
        return not self._managed or any(request.resources.get(name) for name in self._managed)

    def _advise(self, request: Request, nodes: Sequence[Node]) -> Advice:
        rejected: dict[str, str] = {}
        scores: dict[str, float] = {}
        with self._advising:
            if verb := self._own["filter_verb"]:
                asked = {node.host for node in nodes}
                found = self._call(verb, self._arguments(request, nodes), lambda it: messages.read_filtered(it, asked))
                rejected = {host: reason[:_LONGEST_REASON] for host, reason in (found or {}).items()}
            if (verb := self._own["prioritize_verb"]) and (left := [n for n in nodes if n.host not in rejected]):
                scores = self._call(verb, self._arguments(request, left), messages.read_scores) or {}
        return Advice(rejected, {host: score * self._own["weight"] for host, score in scores.items()})

    def _bind(self, binding: Binding) -> Reject | None:
        def read(body: bytes) -> Reject | None:
            # An extender that says no has not failed, so failing open does not overrule it.
            try:
                messages.read_bound(body)
            except messages.Declined as declined:
                return Reject(str(declined)[:_LONGEST_REASON])
            return None

        # A bind that waited for long might come after its room had lapsed.
        if not self._binding.acquire(timeout=self._own["timeout"]):
            raise ExtenderFailed(f"it has been busy with {CONNECTIONS} other binds for {self._own['timeout']:g} s")
        try:
            for instance, node in binding.nodes.items():
                message = messages.binding(binding.request, instance, node.host)
                if rejected := self._call(self._own["bind_verb"], message, read):
                    return rejected
        finally:
            self._binding.release()
        return None

    def _call(self, verb: str, message: object, read: Callable[[bytes], T]) -> T | None:
        """None if it failed open."""
        try:
            return read(self._poster.post(verb, message))
        except Unanswered as error:
            cause = str(error)
        except messages.Declined as error:
            cause = f"it says {str(error)[:_LONGEST_REASON]!r}"
        except (ValueError, RecursionError) as error:
            cause = f"its answer is not understood: {error}"
        if not self._own["fail_open"]:
            raise ExtenderFailed(f"on {verb}, {cause}")
        if (now := time.monotonic()) >= self._next_warning:
            self._next_warning = now + _SECONDS_BETWEEN_WARNINGS
            LOG.warning("Going on without the extender %s: on %s, %s", self._own["url"], verb, cause)
        return None

    def _arguments(self, request: Request, nodes: Sequence[Node]) -> dict[str, object]:
        pod = messages.pod(request, self._names)
        if self._own["node_cache_capable"]:
            return {"Pod": pod, "Nodes": None, "NodeNames": [node.host for node in nodes]}
        return {"Pod": pod, "Nodes": {"metadata": {}, "items": list(map(self._node, nodes))}, "NodeNames": None}

    def _node(self, node: Node) -> msgspec.Raw:
        known = self._encoded.get(node.host)
        if known is None or known[0] is not node:
            known = self._encoded[node.host] = node, msgspec.Raw(msgspec.json.encode(messages.node(node, self._names)))
        return known[1]
