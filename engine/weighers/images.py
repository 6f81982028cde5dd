"""Weighers of the images that a host already has."""

import numpy as np

from shardsched.engine.framework.plugins import Weigher
from shardsched.engine.table.columns import Mask, Vector
from shardsched.engine.table.host_table import HostTable
from shardsched.engine.table.images import IN_USE
from shardsched.engine.table.startup_time import StartupEstimator, has_image_of_known_size
from shardsched.model.images import STARTUP_OPTIONS, images_of
from shardsched.model.plugins import Option, Rules
from shardsched.model.request import Request

_MIB = 2**20
_LEAST_THAT_COUNTS = 23 * _MIB
_MOST_FOR_AN_IMAGE = 1000 * _MIB
# Keeps a start of no time at all from dividing by zero.
_INSTANT = 0.001


class StartupTimeWeigher(Weigher):
    """The estimated seconds to start, negated.

    A host scores its speed as a share of the fastest's, less the slowest's share. So a start that is ten times sooner
    is worth 0.9, and one that is a hundredth sooner is worth 0.01 and does not outweigh free room.
    """

    multiplier_option = "startup_time_weight_multiplier"
    options = (Option(multiplier_option, float, 1.0, "How much a short start-up time counts."), *STARTUP_OPTIONS)

    def __init__(self, rules: Rules) -> None:
        super().__init__(rules)
        self._estimator = StartupEstimator(self.settings)

    def applies_in(self, hosts: HostTable, request: Request) -> bool:
        return has_image_of_known_size(hosts, request)

    def weigh(self, hosts: HostTable, request: Request) -> Vector:
        return -self._estimator.seconds(hosts, request)

    def normalise(self, raw: Vector, fits: Mask) -> Vector:
        speed = 1 / (_INSTANT - raw)
        fitting = speed[fits]
        return (speed - float(fitting.min())) / float(fitting.max())


class ImageLocalityWeigher(Weigher):
    """kube-scheduler's score from 0 to 100: the bytes of whole images held, each times the share of nodes that do."""

    multiplier_option = "image_locality_weight_multiplier"
    options = (Option(multiplier_option, float, 1.0, "How much it counts that a host has the images."),)

    def applies_in(self, hosts: HostTable, request: Request) -> bool:
        return has_image_of_known_size(hosts, request)

    def weigh(self, hosts: HostTable, request: Request) -> Vector:
        held: list[tuple[Mask, Vector | int]]
        if terms := request.terms:
            held, count = [(hosts.gauge(f"{IN_USE}{terms.image_id}") > 0, terms.image_bytes)], 1
        else:
            sizes, count = hosts.images.bundle(hosts.images.known(request)).sizes, len(images_of(request))
            held = [(hosts.images.due(frozenset([name])) < np.inf, size) for name, size in sizes.items()]
        total = np.zeros(len(hosts))
        for holders, size in held:
            total += holders * np.trunc(size * (np.count_nonzero(holders) / len(hosts)))
        most = _MOST_FOR_AN_IMAGE * count
        return 100 * (np.clip(total, _LEAST_THAT_COUNTS, most) - _LEAST_THAT_COUNTS) // (most - _LEAST_THAT_COUNTS)

    def normalise(self, raw: Vector, fits: Mask) -> Vector:
        return raw / 100
