"""One of our profiles, as it is put together from kube-scheduler's weights, resources and extenders."""

import re
from collections.abc import Sequence
from typing import Final, NamedTuple

from shardsched.adapters.kubernetes.config_fields import Fields
from shardsched.adapters.kubernetes.extender_messages import STANDARD_RESOURCES
from shardsched.conf.opts import options
from shardsched.conf.parsing import values
from shardsched.model import plugins
from shardsched.model.errors import InvalidInput, Path, quoted

# These count whatever `weight_classes` lists, so only a multiplier of 0 turns one off.
_ALWAYS_ON: Final = ("TaintTolerationWeigher", "HostPreferenceWeigher", "InstanceAffinityWeigher", "SpreadWeigher")
_CLASSES: Final = {name: ours for ours, (name, _) in STANDARD_RESOURCES.items()} | {"nvidia.com/gpu": "VGPU"}
_SECONDS: Final = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_DURATION_PART: Final = r"(\d{1,20}(?:\.\d{1,20})?)(ns|us|µs|ms|s|m|h)"


class Omission(NamedTuple):
    """Something that was not carried over, or not exactly."""

    path: Path
    reason: str


class Draft:
    """`options` has the text of each option. Each is checked as the configuration's reader would check it."""

    def __init__(self, omissions: list[Omission]) -> None:
        self.options = {"weight_classes": ""}
        self._omissions, self._known = omissions, options.per_profile()
        self._weighers = plugins.installed(plugins.WEIGHERS).classes
        self._weights: dict[str, int] = {}
        for name in _ALWAYS_ON:
            self.options[self._weighers[name].multiplier_option] = "0"

    def omit(self, path: Path, reason: str) -> None:
        self._omissions.append(Omission(path, reason))

    def weigh(self, weigher: str, weight: int, path: Path) -> None:
        if weight < 0:
            raise InvalidInput("a weight cannot be negative", path)
        if weigher not in self._weighers:
            self.omit(path, f"its counterpart, {weigher}, is not installed")
            return
        self._weights[weigher] = self._weights.get(weigher, 0) + weight
        self.options["weight_classes"] = ", ".join(name for name in self._weights if name not in _ALWAYS_ON)
        option = self._weighers[weigher].multiplier_option
        self.options.pop(option, None)
        self._set(option, self._weights[weigher], path)

    def resources(self, option: str, holder: Fields) -> None:
        """From the holder's `resources`, each a name and a weight."""
        listed = [
            f"{_class_of(each.text('name'))}:{each.get('weight', int, 0) or 1}" for each in holder.maps("resources")
        ]
        if listed:
            self._set(option, ", ".join(listed), holder.at("resources"))

    def curve(self, holder: Fields) -> None:
        points = [f"{each.get('utilization', int, 0)}:{each.get('score', int, 0)}" for each in holder.maps("shape")]
        self._set("utilization_curve", ", ".join(points), holder.at("shape"))

    def extender(self, extender: Fields) -> None:
        verbs = {
            verb: text for verb in ("filter", "prioritize", "bind") if (text := extender.get(f"{verb}Verb", str, ""))
        }
        if not verbs or "plugins" in self.options:
            self.omit(extender.path, "a profile has one extender" if verbs else "it neither filters, scores nor binds")
            extender.skip()
            return
        self.options["plugins"] = "HTTPExtender"
        self._set("extender_url", url := extender.text("urlPrefix"), extender.at("urlPrefix"))
        for verb, text in verbs.items():
            self._set(f"extender_{verb}_verb", text.strip("/"), extender.at(f"{verb}Verb"))
        weight, ignorable = extender.get("weight", int, 1), extender.get("ignorable", bool, False)
        if "prioritize" in verbs:
            self._set("extender_weight", weight, extender.at("weight"))
            if not ignorable:
                self.omit(extender.at("prioritizeVerb"), "a failure to score fails the request, unless it fails open")
        if seconds := _timeout(extender):
            self._set("extender_timeout", f"{seconds:g}", extender.at("httpTimeout"))
        self.options["extender_fail_open"] = str(ignorable).lower()
        self.options["extender_node_cache_capable"] = str(extender.get("nodeCacheCapable", bool, False)).lower()
        self._managed(extender.maps("managedResources"), extender.at("managedResources"))
        tls = extender.map("tlsConfig")
        for kind in ("ca", "cert", "key"):
            if file := tls.get(f"{kind}File", str, ""):
                self._set(f"extender_{kind}_file", file, tls.at(f"{kind}File"))
            if tls.take(f"{kind}Data"):
                self.omit(tls.at(f"{kind}Data"), f"put it in a file, and name that in extender_{kind}_file")
        unchecked = extender.get("enableHTTPS", bool, False) and "caFile" not in tls and "caData" not in tls
        if (tls.get("insecure", bool, False) or unchecked) and url.startswith("https:"):
            self.omit(extender.at("urlPrefix"), "the extender's certificate is always verified; set extender_ca_file")

    def _managed(self, resources: Sequence[Fields], path: Path) -> None:
        if names := [each.text("name") for each in resources]:
            self._set("extender_managed_resources", ", ".join(f"{_class_of(name)}:{name}" for name in names), path)
        for each in resources:
            if each.get("ignoredByScheduler", bool, False):
                self.omit(each.at("ignoredByScheduler"), "every resource is enforced, so hosts must list this one")

    def _set(self, option: str, value: object, path: Path) -> None:
        text = str(value)
        try:
            if not text.isprintable() or re.search(r"(^|\s)[#;]|^['\"]", text):
                raise ValueError("it has a character that an option's value cannot")
            values.parse(self._known[option], text)
        except ValueError as fault:
            raise InvalidInput(f"as {option}: {fault}", path) from None
        if self.options.setdefault(option, text) != text:
            self.omit(path, f"{option} is already {self.options[option]}, and a profile has only one")


def _class_of(name: str) -> str:
    return _CLASSES.get(name) or f"CUSTOM_{re.sub('[^A-Z0-9]', '_', name.upper())}"


def _timeout(extender: Fields) -> float:
    """A Go duration, which a Policy gives in nanoseconds."""
    text = str(extender.take("httpTimeout") or 0)
    if re.fullmatch(r"[0-9]{1,20}", text):
        return int(text) / 1e9
    if not re.fullmatch(f"(?:{_DURATION_PART})+", text):
        raise InvalidInput(f"expected a duration such as 30s, got {quoted(text)}", extender.at("httpTimeout"))
    return sum(float(number) * _SECONDS[unit] for number, unit in re.findall(_DURATION_PART, text))
