"""Adapts a plugin that has an `advise` method to the engine's internal interface for advisors.

An advisor is a slow plugin that filters and scores hosts outside the worker's lock.
"""

import math
from numbers import Real

from shardsched.engine.framework.profile import applicable_plugins, call_plugin, plugin_name
from shardsched.engine.plugins.base import ALL_FILTER_WAIVERS
from shardsched.engine.plugins.extension_points import Advice, Advisor
from shardsched.engine.plugins.questions import AdviceScope, AdvisorAnswer, AdvisorQuestion, Rejection, Weights
from shardsched.model.errors import PluginFailed
from shardsched.model.requests.request import Request


class HostAdvisor:
    """Asks the plugin, in one call, about all hosts that passed the other filters.

    The plugin's scores are added to the hosts' totals without being normalized.
    """

    def __init__(self, plugin: Advisor) -> None:
        self._plugin, self._name = plugin, plugin_name(plugin)

    def advice_scope(self, request: Request) -> AdviceScope | None:
        skips_filters = request.waivers & ALL_FILTER_WAIVERS  # A forced host or a rebuild skips the filters.
        applies = not skips_filters and applicable_plugins([self._plugin], request)
        return AdviceScope([self._name]) if applies else None

    def answer(self, question: AdvisorQuestion) -> AdvisorAnswer:
        one_per_host = tuple({node.host: node for node in question.nodes}.values())
        advice = call_plugin(self._plugin, self._plugin.advise, question.request, one_per_host, returns=Advice)
        if not all(map(_is_finite, advice.scores.values())):
            raise PluginFailed.from_error(self._name, ValueError("advise() must give finite scores"))
        reasons = advice.rejected
        passed = [node for node in question.nodes if node.host not in reasons]
        rejected = [Rejection(node, self._name, reasons[node.host]) for node in question.nodes if node.host in reasons]
        scores = [advice.scores.get(node.host, 0.0) for node in passed]
        weights = Weights(self._name, raw=scores, normalized=scores, multipliers=[1.0] * len(passed))
        return AdvisorAnswer(passed, rejected, [weights])

    def check(self) -> None:
        """Do nothing, because a plugin that implements `Advisor` has no health check."""

    def close(self) -> None:
        pass


def _is_finite(score: object) -> bool:
    return isinstance(score, Real) and math.isfinite(score)
