"""On generated cases, the hosts that pass and the best score are those of Nova's own code and real Placement.

CI runs a sample. For the whole: DIFFERENTIAL_CASES=2000 tools/test -e nova -- tests/nova/test_differential.py -s
The environments nova29 to nova33 compare with those releases.
"""

import contextlib
import json
import os
import random
import subprocess
from collections import Counter

import pytest
from differential import cases, fleets, neutron
from differential.shardsched_side import ShardschedEvaluator

from stack.deployment import describe, environment, module_command, write_conf

CASES = int(os.environ.get("DIFFERENTIAL_CASES", "200"))
CASES_PER_FLEET = min(200, CASES // 4)
CASES_PER_CONFIGURATION = 5
# Each rule must affect the outcome in this many cases. Counting is expensive in Placement, so it stops at this number.
MIN_CASES_PER_RULE = 20 if CASES >= 2000 else 1

# This rule removes no host, by design.
NEVER_DECISIVE = {"AllHostsFilter"}


@pytest.fixture
def neutron_url():
    with neutron.serving() as url:
        yield url


@pytest.fixture
def stock(fleet, neutron_url):
    service = {"auth_type": "admin_token", "token": "admin", "endpoint": neutron_url, "endpoint_override": neutron_url}
    log = fleet.folder / "differential-stock.log"
    conf = write_conf(fleet.folder / "differential-stock.conf", {"neutron": service})
    command = module_command("differential.stock", fleet.nova_conf, conf)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with log.open("w") as errors, subprocess.Popen(command, env=environment(), stderr=errors, **pipes) as process:

        def judge(**batch):
            with contextlib.suppress(BrokenPipeError):
                print(json.dumps(batch), file=process.stdin, flush=True)
            answer = process.stdout.readline()
            assert answer, log.read_text()[-4000:]
            return json.loads(answer)

        try:
            yield judge
        finally:
            process.kill()
            with fleet.connect("api") as connection:
                connection.exec_driver_sql("UPDATE cell_mappings SET disabled = 0")


def disagreement(theirs, ours):
    scores = theirs["scores"]
    if set(ours.ranking) != scores.keys():
        ranked = set(ours.ranking)
        return f"only stock passes {sorted(scores.keys() - ranked)}, only we {sorted(ranked - scores.keys())}"
    # nova-scheduler does not weigh a single host.
    if len(scores) > 1:
        best = pytest.approx(max(scores.values()), abs=1e-6, rel=0)
        if ours.best_score != best or scores[ours.ranking[0]] != best:
            return f"we score {ours.best_score} and choose {ours.ranking[0]}, and stock scores {scores}"
    return None


@pytest.mark.timeout(100 + 3 * CASES)
def test_feasible_hosts_and_best_scores_match_novas(fleet, stock, neutron_url):
    rules = set(describe().rules) - NEVER_DECISIVE
    decisive, passing, faults, stock_at_odds = Counter(), [], [], 0
    report = fleet.folder / "differences.json"
    for number in range(3 * CASES // CASES_PER_FLEET):
        # The test runs beyond its number of cases only for a rule that has not yet affected an outcome.
        if number * CASES_PER_FLEET >= CASES and all(decisive[rule] >= MIN_CASES_PER_RULE for rule in rules):
            break
        rng, plain_rng = random.Random(number), random.Random(f"plain {number}")
        hosts = fleets.seed(fleet, rng, number)
        instances = {host.name: [instance.uuid for instance in host.instances] for host in hosts}
        with ShardschedEvaluator(fleet, neutron_url) as ours:
            for _ in range(CASES_PER_FLEET // CASES_PER_CONFIGURATION):
                settings = cases.settings(rng, hosts, fleets.has_legacy_pinning(number))
                calls = [cases.call(rng, hosts) for _ in range(CASES_PER_CONFIGURATION)]
                calls.append(cases.plain_call(plain_rng))
                uncovered = [rule for rule in rules if decisive[rule] < MIN_CASES_PER_RULE]
                stock_results = stock(settings=settings, instances=instances, calls=calls, uncovered=uncovered)
                for call, theirs, outcome in zip(calls, stock_results, ours.evaluate(settings, calls), strict=True):
                    decisive.update(theirs["decisive"])
                    passing.append(len(theirs["scores"]))
                    if fault := disagreement(theirs, outcome):
                        alone = {"settings": settings, "instances": instances, "calls": [call], "uncovered": []}
                        if not disagreement(*stock(**alone, as_computes=True), outcome):
                            stock_at_odds += 1
                            continue
                        faults.append({"fault": fault, "why": outcome.why, "fleet": number, **settings, **call})
                        report.write_text(json.dumps(faults))
        seldom = {rule: decisive[rule] for rule in rules if decisive[rule] < MIN_CASES_PER_RULE}
        print(f"{len(passing)} cases, {len(faults)} differ; seldom decisive: {seldom}", flush=True)

    choices = sum(count > 1 for count in passing)
    print(
        f"{len(passing)} cases: {passing.count(0)} refused, {choices} with a choice, {len(faults)} differ. {decisive}"
    )
    print(f"Apart from those, in {stock_at_odds} stock passes a host whose compute would refuse the guest")
    assert stock_at_odds <= len(passing) // 1000
    assert [fault["fault"] for fault in faults] == [], f"the cases are in {report}"
    assert len(passing) >= CASES
    assert choices > len(passing) / 2
    assert {rule: decisive[rule] for rule in rules if decisive[rule] < MIN_CASES_PER_RULE} == {}
