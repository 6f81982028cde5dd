"""The weigher that counts how often the image's properties occur among a host's instances."""

import numpy as np

from shardsched.adapters.nova.mirror.node_attributes import image_gauge
from shardsched.adapters.nova.weighers.metrics import parse_ratios
from shardsched.engine import HostTable, Vector, Weigher
from shardsched.model.plugins import Option, Rules
from shardsched.model.requests.request import Request

_MULTIPLIER_HELP = "A positive value packs instances with similar images, a negative one spreads them, and 0 is off."
_MULTIPLIER = Option("image_props_weight_multiplier", float, 0.0, _MULTIPLIER_HELP)
_SETTING_HELP = "The weight of each image property, as in os_distro=2. If empty, each has weight 1."
_SETTING = Option("image_props_weight_setting", list, (), _SETTING_HELP)


class ImagePropertiesWeigher(Weigher):
    multiplier_option = _MULTIPLIER.name
    options = (_MULTIPLIER, _SETTING)

    def __init__(self, rules: Rules) -> None:
        super().__init__(rules)
        self._ratios = dict(parse_ratios(self.settings[_SETTING.name]))

    def applies(self, request: Request) -> bool:
        # Only the configured multiplier enables this weigher. A multiplier in a host's aggregate metadata cannot.
        return request.is_from_adapter and bool(self.settings[_MULTIPLIER.name] and request.image.properties)

    def weigh(self, hosts: HostTable, request: Request) -> Vector:
        total = np.zeros(len(hosts))
        for key, value in request.image.properties.items():
            ratio = self._ratios.get(key, 0.0) if self._ratios else 1.0
            if ratio:
                # For each host, the gauge counts the instances whose image has this key and value.
                total += ratio * hosts.gauge(image_gauge(key, value))
        return total
