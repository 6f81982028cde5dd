"""The plugin that runs a shard's out-of-tree filters and weighers.

It is enabled automatically when `enabled_filters` or `weight_classes` names such a class.
"""

from collections.abc import Iterator

from shardsched.adapters.nova.out_of_tree.connection import CallFailed
from shardsched.adapters.nova.out_of_tree.process_pool import ClassProcess, ProcessPool
from shardsched.engine.plugins.base import Plugin
from shardsched.engine.plugins.questions import AdviceScope, AdvisorAnswer, AdvisorQuestion, Rejection, Weights
from shardsched.model.errors import PluginFailed
from shardsched.model.plugins import Rules
from shardsched.model.requests.overrides import Waiver
from shardsched.model.requests.request import Request

# Hosts are sent in batches. The batch size doubles until it reaches this limit. Each batch has its own time-out.
_MAX_BATCH_SIZE = 256


class OutOfTreeClasses(Plugin):
    """Answers the engine's questions by running the classes in other processes.

    A question lists some nodes. It asks which of them can take one instance of a request, and what their scores are.
    """

    def __init__(self, rules: Rules) -> None:
        super().__init__(rules)
        if rules.out_of_tree is None:
            raise ValueError("do not list this plugin; list out-of-tree classes in enabled_filters or weight_classes")
        self._classes = rules.out_of_tree
        try:
            self._pool = ProcessPool(self._classes)
        except CallFailed as error:
            raise self._failure(error, "failed to load") from None

    def advice_scope(self, request: Request) -> AdviceScope | None:
        filters = () if _is_forced(request) else self._classes.filters
        weighers = self._classes.weighers
        if not (request.is_from_adapter and (filters or weighers)):
            return None
        needs_all_nodes = bool(weighers) or self._pool.filter_features["overrides_filter_all"]
        is_per_instance = bool(weighers) or not self._pool.filter_features["filters_run_once"]
        return AdviceScope(filters, needs_all_nodes, is_per_instance)

    def answer(self, question: AdvisorQuestion) -> AdvisorAnswer:
        try:
            with self._pool.borrow(question.request.id) as process:
                _begin(process, question)
                answer = self._filter(process, question)
                if self._classes.weighers:
                    answer.weights = [Weights(**weights) for weights in process.call("weigh")]
                return answer
        except CallFailed as error:
            raise self._failure(error, "failed") from None

    def check(self) -> None:
        try:
            self._pool.replace_dead_processes()
        except CallFailed as error:
            raise self._failure(error, "failed to load") from None

    def close(self) -> None:
        self._pool.close()

    def _filter(self, process: ClassProcess, question: AdvisorQuestion) -> AdvisorAnswer:
        answer = AdvisorAnswer()
        for batch in self._batches(question):
            nodes, digests = question.nodes[batch], question.report_digests[batch].tolist()
            hosts = [
                (node.uuid, node.host, node.name, node.cell, digest, node.version)
                for node, digest in zip(nodes, digests, strict=True)
            ]
            passed_before = [node.uuid for node in nodes if node.id in question.passed_before]
            rejected = process.call(
                "filter", hosts=hosts, passed_before=passed_before, is_forced=_is_forced(question.request)
            )
            answer.passed += [node for node in nodes if node.uuid not in rejected]
            answer.rejected += [Rejection(node, rejected[node.uuid]) for node in nodes if node.uuid in rejected]
            if question.wanted is not None and len(answer.passed) >= question.wanted:
                break
        return answer

    def _batches(self, question: AdvisorQuestion) -> Iterator[slice]:
        if self._pool.filter_features["overrides_filter_all"]:
            yield slice(None)
            return
        start, size = 0, min(question.wanted or _MAX_BATCH_SIZE, _MAX_BATCH_SIZE)
        while start < len(question.nodes):
            yield slice(start, start + size)
            start, size = start + size, min(2 * size, _MAX_BATCH_SIZE)

    def _failure(self, error: CallFailed, what_happened: str) -> PluginFailed:
        name = error.culprit or " or ".join((*self._classes.filters, *self._classes.weighers))
        return PluginFailed(f"the plugin {name} {what_happened}: {error}")


def _is_forced(request: Request) -> bool:
    return Waiver.FORCED_HOST in request.waivers


def _begin(process: ClassProcess, question: AdvisorQuestion) -> None:
    request = question.request
    if not (spec := request.overrides.original_request):
        raise CallFailed("", "the request came without a RequestSpec object")
    earlier_nodes = [(node.uuid, node.host) for node in question.earlier]
    fields = {"spec": spec, "request_id": request.id, "instances": request.instances, "earlier": earlier_nodes}
    process.call("begin", attributes_version=question.attributes_version, resources=request.resources, question=fields)
