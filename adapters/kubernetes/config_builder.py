"""Builds the options of a shardsched profile from kube-scheduler's weights, resources and extenders."""

import re
from collections.abc import Sequence
from typing import Final

from shardsched.adapters.kubernetes.config_fields import FieldReader
from shardsched.adapters.kubernetes.extender_messages import STANDARD_RESOURCES
from shardsched.conf.opts import scheduler
from shardsched.conf.parsing import values
from shardsched.model import plugins
from shardsched.model.errors import InvalidInput, Path, quoted

# These weighers run even if `weight_classes` omits them, so only a multiplier of 0 disables them.
_ALWAYS_ON: Final = ("TaintTolerationWeigher", "HostPreferenceWeigher", "InstanceAffinityWeigher", "SpreadWeigher")
_CLASS_BY_KUBERNETES_NAME: Final = {
    **{name: resource_class for resource_class, (name, _unit) in STANDARD_RESOURCES.items()},
    "nvidia.com/gpu": "VGPU",
}
_VERBS: Final = ("filter", "prioritize", "bind")
_SECONDS_PER_UNIT: Final = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_DURATION_PART: Final = r"(\d{1,20}(?:\.\d{1,20})?)(ns|us|µs|ms|s|m|h)"

# A setting that was not imported, or was imported only approximately: its path and the reason.
Omission = tuple[Path, str]


class ProfileBuilder:
    """Collects a profile's options as text, and validates each option as the configuration loader would."""

    def __init__(self, omissions: list[Omission]) -> None:
        self.options = {"weight_classes": ""}
        self._omissions = omissions
        self._definitions = scheduler.get_profile_opts()
        self._weighers = plugins.installed(plugins.WEIGHERS).classes
        self._weights: dict[str, int] = {}
        for name in _ALWAYS_ON:
            self.options[self._weighers[name].multiplier_option] = "0"

    def report_omission(self, path: Path, reason: str) -> None:
        """Report that the setting at `path` is not imported, or not exactly. An empty path means the whole file."""
        self._omissions.append((path, reason))

    def add_weigher(self, weigher: str, weight: int, path: Path) -> None:
        if weight < 0:
            raise InvalidInput("a weight cannot be negative", path)
        if weigher not in self._weighers:
            self.report_omission(path, f"the equivalent weigher, {weigher}, is not installed")
            return
        self._weights[weigher] = self._weights.get(weigher, 0) + weight
        self.options["weight_classes"] = ", ".join(name for name in self._weights if name not in _ALWAYS_ON)
        option = self._weighers[weigher].multiplier_option
        # Several plugins can map to one weigher. Their weights add up, so the sum replaces the earlier value.
        self.options.pop(option, None)
        self._set_option(option, self._weights[weigher], path)

    def set_resource_weights(self, option: str, parent: FieldReader) -> None:
        """Set `option` from the list of names and weights in the parent's `resources` field."""
        weights = [
            f"{_to_resource_class(resource.require_text('name'))}:{resource.get('weight', int, 0) or 1}"
            for resource in parent.get_maps("resources")
        ]
        if weights:
            self._set_option(option, ", ".join(weights), parent.path_of("resources"))

    def set_utilization_curve(self, parent: FieldReader) -> None:
        points = parent.get_maps("shape")
        curve = ", ".join(f"{point.get('utilization', int, 0)}:{point.get('score', int, 0)}" for point in points)
        self._set_option("utilization_curve", curve, parent.path_of("shape"))

    def add_extender(self, extender: FieldReader) -> None:
        verbs = {verb: text for verb in _VERBS if (text := extender.get(f"{verb}Verb", str, ""))}
        if not verbs or "plugins" in self.options:
            reason = "a profile can have only one extender" if verbs else "it has no filter, prioritize or bind verb"
            self.report_omission(extender.path, reason)
            extender.ignore_all()
            return
        self.options["plugins"] = "HTTPExtender"
        url = extender.require_text("urlPrefix")
        self._set_option("extender_url", url, extender.path_of("urlPrefix"))
        for verb, text in verbs.items():
            self._set_option(f"extender_{verb}_verb", text.strip("/"), extender.path_of(f"{verb}Verb"))
        weight, ignorable = extender.get("weight", int, 1), extender.get("ignorable", bool, False)
        if "prioritize" in verbs:
            self._set_option("extender_weight", weight, extender.path_of("weight"))
            if not ignorable:
                reason = "in shardsched a scoring error fails the request, unless extender_fail_open is set"
                self.report_omission(extender.path_of("prioritizeVerb"), reason)
        if seconds := _read_timeout(extender):
            self._set_option("extender_timeout", f"{seconds:g}", extender.path_of("httpTimeout"))
        self.options["extender_fail_open"] = str(ignorable).lower()
        self.options["extender_node_cache_capable"] = str(extender.get("nodeCacheCapable", bool, False)).lower()
        self._set_managed_resources(extender.get_maps("managedResources"), extender.path_of("managedResources"))
        tls = extender.get_map("tlsConfig")
        for kind in ("ca", "cert", "key"):
            if file := tls.get(f"{kind}File", str, ""):
                self._set_option(f"extender_{kind}_file", file, tls.path_of(f"{kind}File"))
            if tls.get_raw(f"{kind}Data"):
                self.report_omission(
                    tls.path_of(f"{kind}Data"), f"save the data to a file and set extender_{kind}_file"
                )
        skips_tls_verification = (
            extender.get("enableHTTPS", bool, False) and "caFile" not in tls and "caData" not in tls
        )
        if (tls.get("insecure", bool, False) or skips_tls_verification) and url.startswith("https:"):
            reason = "shardsched always verifies the extender's certificate; set extender_ca_file"
            self.report_omission(extender.path_of("urlPrefix"), reason)

    def _set_managed_resources(self, resources: Sequence[FieldReader], path: Path) -> None:
        if names := [resource.require_text("name") for resource in resources]:
            pairs = ", ".join(f"{_to_resource_class(name)}:{name}" for name in names)
            self._set_option("extender_managed_resources", pairs, path)
        for resource in resources:
            if resource.get("ignoredByScheduler", bool, False):
                reason = "shardsched cannot ignore a resource, so the hosts' inventories must list this one"
                self.report_omission(resource.path_of("ignoredByScheduler"), reason)

    def _set_option(self, option: str, value: object, path: Path) -> None:
        text = str(value)
        try:
            # An INI parser would take these characters for a comment or a quotation.
            if not text.isprintable() or re.search(r"(^|\s)[#;]|^['\"]", text):
                raise ValueError("it contains a character that is not allowed in an option value")
            values.parse(self._definitions[option], text)
        except ValueError as error:
            raise InvalidInput(f"not valid for the option {option}: {error}", path) from None
        if self.options.setdefault(option, text) != text:
            self.report_omission(
                path, f"{option} is already {self.options[option]}, and a profile can set it only once"
            )


def _to_resource_class(name: str) -> str:
    return _CLASS_BY_KUBERNETES_NAME.get(name) or f"CUSTOM_{re.sub('[^A-Z0-9]', '_', name.upper())}"


def _read_timeout(extender: FieldReader) -> float:
    """Return `httpTimeout` in seconds. It is a Go duration such as 30s or, in a legacy Policy file, nanoseconds."""
    text = str(extender.get_raw("httpTimeout") or 0)
    if re.fullmatch(r"[0-9]{1,20}", text):
        return int(text) / 1e9
    if not re.fullmatch(f"(?:{_DURATION_PART})+", text):
        raise InvalidInput(f"expected a duration such as 30s, got {quoted(text)}", extender.path_of("httpTimeout"))
    return sum(float(number) * _SECONDS_PER_UNIT[unit] for number, unit in re.findall(_DURATION_PART, text))
