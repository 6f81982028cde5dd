"""Weighers that prefer hosts which already have an instance's images."""

import numpy as np

from shardsched.engine.columns import Mask, Vector
from shardsched.engine.plugins.base import Weigher
from shardsched.engine.table.host_table import HostTable
from shardsched.engine.table.startup_time import StartupEstimator, find_images, has_image_of_known_size
from shardsched.model.hosts.images import STARTUP_OPTIONS
from shardsched.model.plugins import Option, Rules
from shardsched.model.requests.request import Request

_MIB = 2**20
# These are the thresholds of kube-scheduler's ImageLocality plugin.
_MIN_BYTES = 23 * _MIB
_MAX_BYTES_PER_IMAGE = 1000 * _MIB
# This prevents a division by zero for a start-up time of zero.
_EPSILON_SECONDS = 0.001


class StartupTimeWeigher(Weigher):
    """Prefers the hosts with the shortest estimated start-up time.

    Speed is 1 / time. The score is (speed - lowest speed) / highest speed. So the fastest host scores 0.9 if it is ten
    times as fast as the slowest. If it is 1% faster, it scores 0.01, which does not outweigh free capacity.
    """

    multiplier_option = "startup_time_weight_multiplier"
    options = (Option(multiplier_option, float, 1.0, "The weight of a short start-up time."), *STARTUP_OPTIONS)

    def __init__(self, rules: Rules) -> None:
        super().__init__(rules)
        self._estimator = StartupEstimator(self.settings)

    def applies_to_hosts(self, hosts: HostTable, request: Request) -> bool:
        return has_image_of_known_size(hosts, request)

    def weigh(self, hosts: HostTable, request: Request) -> Vector:
        return -self._estimator.seconds(hosts, request)

    def normalise(self, raw: Vector, passed: Mask) -> Vector:
        speed = 1 / (_EPSILON_SECONDS - raw)  # `raw` is the negated time.
        passed_speeds = speed[passed]
        return (speed - float(passed_speeds.min())) / float(passed_speeds.max())


class ImageLocalityWeigher(Weigher):
    """Scores as kube-scheduler does: the size of each image on a host, times the share of nodes that have it."""

    multiplier_option = "image_locality_weight_multiplier"
    options = (Option(multiplier_option, float, 1.0, "The weight of the request's images that a host already has."),)

    def applies_to_hosts(self, hosts: HostTable, request: Request) -> bool:
        return has_image_of_known_size(hosts, request)

    def weigh(self, hosts: HostTable, request: Request) -> Vector:
        images, image_count = find_images(hosts, request)
        total = np.zeros(len(hosts))
        for has_image, size in images:
            total += has_image * np.trunc(size * (np.count_nonzero(has_image) / len(hosts)))
        max_bytes = _MAX_BYTES_PER_IMAGE * image_count
        return 100 * (np.clip(total, _MIN_BYTES, max_bytes) - _MIN_BYTES) // (max_bytes - _MIN_BYTES)

    def normalise(self, raw: Vector, passed: Mask) -> Vector:
        return raw / 100
