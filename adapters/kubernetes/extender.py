"""Plugin that calls a kube-scheduler extender: an HTTP service that filters hosts, scores them and binds instances."""

import logging
import re
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

import msgspec

from shardsched.adapters.kubernetes import extender_messages as messages
from shardsched.adapters.kubernetes.extender_http import MAX_CALLS, ExtenderClient, ExtenderUnavailable, validate_url
from shardsched.engine.plugins.base import Plugin
from shardsched.engine.plugins.extension_points import Advice, Binding, Reject
from shardsched.model.errors import quoted
from shardsched.model.hosts.fleet import Node
from shardsched.model.plugins import Option, Rules
from shardsched.model.requests.request import Request

LOG = logging.getLogger(__name__)

T = TypeVar("T")

_VERB = re.compile(r"[\w.~-]+(/[\w.~-]+)*", re.ASCII)
_MAX_REASON_LENGTH = 300
_NODE_CACHE_SECONDS = 600
_SECONDS_BETWEEN_WARNINGS = 10.0
_BIND_HELP = "The verb that binds an instance to its host, if any."
_FAIL_OPEN_HELP = "Whether to ignore the extender when it fails, rather than fail the request."
_MANAGED_HELP = (
    "Call the extender only for requests that use one of these resource classes. "
    "Write each as CLASS or CLASS:KUBERNETES_NAME."
)


def _validate_verb(text: str) -> None:
    if not _VERB.fullmatch(text):
        raise ValueError(f"expected the end of a URL's path, such as 'filter', got {quoted(text)}")


def _parse_managed_resources(items: Sequence[str]) -> dict[str, str]:
    """Map each resource class to its Kubernetes name, which is an empty string if the item gives no name."""
    aliases = {name.strip(): alias.strip() for name, _, alias in (item.partition(":") for item in items)}
    for name in aliases:
        if not re.fullmatch(r"[A-Z0-9_]+", name):
            raise ValueError(f"expected CLASS or CLASS:NAME, such as VGPU:nvidia.com/gpu, got {quoted(name)}")
    return aliases


class ExtenderFailed(Exception):
    """Raised when too many binds are in progress, or when a call fails and `extender_fail_open` is off."""


class HTTPExtender(Plugin):
    """Filters and scores hosts, and binds instances, through the extender's verbs (the last parts of its URLs)."""

    options = (
        Option("extender_url", str, None, "The URL to which HTTPExtender appends its verbs.", check=validate_url),
        Option("extender_filter_verb", str, None, "The verb that filters hosts, if any.", check=_validate_verb),
        Option("extender_prioritize_verb", str, None, "The verb that scores hosts, if any.", check=_validate_verb),
        Option("extender_bind_verb", str, None, _BIND_HELP, check=_validate_verb),
        Option("extender_weight", float, 1.0, "How much a host's score rises if the extender rates it 10 out of 10."),
        Option("extender_timeout", float, 5.0, "Seconds that each call to the extender may take.", 0.001),
        Option("extender_fail_open", bool, False, _FAIL_OPEN_HELP),
        Option("extender_node_cache_capable", bool, False, "Send the hosts' names, rather than whole Node objects."),
        Option("extender_managed_resources", list, (), _MANAGED_HELP, check=_parse_managed_resources),
        Option("extender_ca_file", str, None, "The CA certificates for the extender. The default is the system's."),
        Option("extender_cert_file", str, None, "A client certificate to present to the extender."),
        Option("extender_key_file", str, None, "The client certificate's key, if that is in a file of its own."),
    )

    def __init__(self, rules: Rules) -> None:
        super().__init__(rules)
        config = {option.name.removeprefix("extender_"): self.settings[option.name] for option in self.options}
        if not config["url"] or not (config["filter_verb"] or config["prioritize_verb"] or config["bind_verb"]):
            verb_options = "extender_filter_verb, extender_prioritize_verb and extender_bind_verb"
            raise ValueError(f"set extender_url, and at least one of {verb_options}")
        tls_files = config["ca_file"], config["cert_file"], config["key_file"]
        self._config = config
        self._client = ExtenderClient(config["url"], config["timeout"], *tls_files)
        self._managed_resources = _parse_managed_resources(config["managed_resources"])
        self._resource_names = {name: alias for name, alias in self._managed_resources.items() if alias}
        self._node_cache: dict[str, tuple[Node, msgspec.Raw]] = {}
        self._node_cache_expires_at = 0.0
        self._advise_slots, self._bind_slots = (threading.Semaphore(MAX_CALLS), threading.Semaphore(MAX_CALLS))
        self._next_warning_at = 0.0
        # Define a hook only if its verb is set. Even a `bind` hook that did nothing would have a cost: each resource
        # claim would stay provisional (expiring unless it is renewed) until the hook returned.
        if config["filter_verb"] or config["prioritize_verb"]:
            self.advise = self._advise
        if config["bind_verb"]:
            self.bind = self._bind

    def applies(self, request: Request) -> bool:
        return not self._managed_resources or any(request.resources.get(name) for name in self._managed_resources)

    def _advise(self, request: Request, nodes: Sequence[Node]) -> Advice:
        rejected: dict[str, str] = {}
        scores: dict[str, float] = {}
        with self._advise_slots:
            if verb := self._config["filter_verb"]:
                hosts, args = {node.host for node in nodes}, self._build_extender_args(request, nodes)
                parse = partial(
                    messages.parse_filter_result, hosts=hosts, was_sent_only_names=self._config["node_cache_capable"]
                )
                reasons = self._call(verb, args, parse)
                rejected = {host: reason[:_MAX_REASON_LENGTH] for host, reason in (reasons or {}).items()}
            verb = self._config["prioritize_verb"]
            if verb and (feasible := [node for node in nodes if node.host not in rejected]):
                scores = self._call(verb, self._build_extender_args(request, feasible), messages.parse_priorities) or {}
        return Advice(rejected, {host: score * self._config["weight"] for host, score in scores.items()})

    def _bind(self, binding: Binding) -> Reject | None:
        # Limit the wait for the semaphore, because the instance's provisional claim could expire in the meantime.
        if not self._bind_slots.acquire(timeout=self._config["timeout"]):
            raise ExtenderFailed(f"{MAX_CALLS} other binds were still in progress after {self._config['timeout']:g} s")
        try:
            for instance, node in binding.nodes.items():
                message = messages.build_binding_args(binding.request, instance, node.host)
                # A rejected bind is not a failure of the extender, so `extender_fail_open` does not apply.
                if reason := self._call(self._config["bind_verb"], message, messages.parse_bind_error):
                    return Reject(reason[:_MAX_REASON_LENGTH])
        finally:
            self._bind_slots.release()
        return None

    def _call(self, verb: str, message: object, parse: Callable[[bytes], T]) -> T | None:
        """Post the message and parse the response. Return None if the call fails and `extender_fail_open` is set."""
        try:
            return parse(self._client.post(verb, message))
        except ExtenderUnavailable as error:
            cause = str(error)
        except messages.ErrorResponse as error:
            cause = f"it returned the error {str(error)[:_MAX_REASON_LENGTH]!r}"
        except (ValueError, RecursionError) as error:
            cause = f"its response is invalid: {error}"
        if not self._config["fail_open"]:
            raise ExtenderFailed(f"on {verb}, {cause}")
        if (now := time.monotonic()) >= self._next_warning_at:
            self._next_warning_at = now + _SECONDS_BETWEEN_WARNINGS
            LOG.warning("Ignoring the failed extender %s: on %s, %s", self._config["url"], verb, cause)
        return None

    def _build_extender_args(self, request: Request, nodes: Sequence[Node]) -> dict[str, object]:
        pod = messages.build_pod(request, self._resource_names)
        if self._config["node_cache_capable"]:
            return {"Pod": pod, "Nodes": None, "NodeNames": [node.host for node in nodes]}
        if (now := time.monotonic()) >= self._node_cache_expires_at:
            # A plugin is not told when a host is removed, so the cache would otherwise grow for ever.
            self._node_cache, self._node_cache_expires_at = {}, now + _NODE_CACHE_SECONDS
        return {"Pod": pod, "Nodes": {"metadata": {}, "items": list(map(self._encode_node, nodes))}, "NodeNames": None}

    def _encode_node(self, node: Node) -> msgspec.Raw:
        cached_node, encoded = self._node_cache.get(node.host, (None, None))
        if encoded is None or cached_node is not node:
            encoded = msgspec.Raw(msgspec.json.encode(messages.build_node(node, self._resource_names)))
            self._node_cache[node.host] = node, encoded
        return encoded
