# For `promtool test rules`.
rule_files: [../../../etc/alerts.yaml]
tests:
  - name: a healthy deployment, seen by two routers, with an empty default shard
    interval: 1m
    input_series:
      - {series: 'shardsched_database_up{instance="r1"}', values: 1x60}
      - {series: 'shardsched_broker_up{instance="r1"}', values: 1x60}
      - {series: 'shardsched_ready{instance="r1"}', values: 1x60}
      - {series: 'shardsched_placement_up{instance="r1"}', values: 1x60}
      - {series: 'shardsched_cell_up{instance="r1", cell="c", name="cell1"}', values: 1x60}
      - {series: 'shardsched_mirror_age_seconds{instance="r1"}', values: 5x60}
      - {series: 'shardsched_load_hosts{shard="a", state="fresh"}', values: 3x60}
      - {series: 'shardsched_load_hosts{shard="a", state="stale"}', values: 0x60}
      - {series: 'shardsched_workers{shard="default"}', values: 0x60}
      - {series: 'shardsched_hosts{shard="default"}', values: 0x60}
      - {series: 'shardsched_worker_up{instance="r1", shard="a", worker="w"}', values: 0x60}
      - {series: 'shardsched_worker_up{instance="r2", shard="a", worker="w"}', values: 1x60}
      - {series: 'shardsched_requests_total{shard="a", result="placed"}', values: 0+1000x60}
      - {series: 'shardsched_requests_total{shard="a", result="no_valid_host"}', values: 0+10x60}
      - {series: 'shardsched_requests_total{shard="a", result="overloaded"}', values: 0x60}
      - {series: 'shardsched_requests_total{shard="a", result="deadline_exceeded"}', values: 0+1x60}
      - {series: 'shardsched_resource_used{shard="a", resource="VCPU"}', values: 80x60}
      - {series: 'shardsched_resource_capacity{shard="a", resource="VCPU"}', values: 100x60}
    promql_expr_test:
      - {expr: ALERTS, eval_time: 50m, exp_samples: []}

  - name: no router
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 5m
        exp_samples: [{labels: '{alertname="ShardschedNoRouter"}', value: 1}]

  - name: everything else is wrong
    interval: 1m
    input_series:
      - {series: 'shardsched_database_up{instance="r1"}', values: 0x60}
      - {series: 'shardsched_broker_up{instance="r1"}', values: 0x60}
      - {series: 'shardsched_ready{instance="r1"}', values: 0x60}
      - {series: 'shardsched_placement_up{instance="r1"}', values: 0x60}
      - {series: 'shardsched_cell_up{instance="r1", cell="c", name="cell1"}', values: 0x60}
      - {series: 'shardsched_mirror_age_seconds{instance="r1"}', values: 0+60x60}
      - {series: 'shardsched_workers{shard="a"}', values: 0x60}
      - {series: 'shardsched_hosts{shard="a"}', values: 3x60}
      - {series: 'shardsched_worker_up{shard="a", worker="w"}', values: 0x60}
      - {series: 'shardsched_table_age_seconds{shard="a", worker="w"}', values: 0+60x60}
      - {series: 'shardsched_requests_total{shard="a", result="no_valid_host"}', values: 0+10x60}
      - {series: 'shardsched_requests_total{shard="a", result="overloaded"}', values: 0+10x60}
      - {series: 'shardsched_requests_total{shard="a", result="deadline_exceeded"}', values: 0+10x60}
      - {series: 'shardsched_request_duration_seconds_bucket{shard="a", le="5.0"}', values: 0+10x60}
      - {series: 'shardsched_request_duration_seconds_bucket{shard="a", le="10.0"}', values: 0+30x60}
      - {series: 'shardsched_request_duration_seconds_bucket{shard="a", le="+Inf"}', values: 0+30x60}
      - {series: 'shardsched_lost_races_total{shard="a", worker="w"}', values: 0+10x60}
      - {series: 'shardsched_attempts_total{shard="a", worker="w", result="lost_race"}', values: 0+10x60}
      - {series: 'shardsched_resource_used{shard="a", resource="VCPU"}', values: 95x60}
      - {series: 'shardsched_resource_capacity{shard="a", resource="VCPU"}', values: 100x60}
      - {series: 'shardsched_history_dropped_total{instance="r1"}', values: 0+1x60}
      - {series: 'shardsched_load_hosts{shard="a", state="missing"}', values: 1x60}
      - {series: 'shardsched_sharding_mistakes{instance="r1", kind="empty_shard", subject="sdd", message="sdd has no hosts"}', values: 1x60}
      - {series: 'shardsched_sharding_mistakes{instance="r2", kind="empty_shard", subject="sdd", message="sdd has no hosts"}', values: 1x60}
      - {series: 'shardsched_sharding_mistakes{instance="r2", kind="stale_mirror", subject="nova"}', values: 1x60}
    promql_expr_test:
      - expr: count(count by (alertname) (ALERTS{alertstate="firing"}))
        eval_time: 50m
        exp_samples: [{labels: '{}', value: 18}]
    alert_rule_test:
      - alertname: ShardschedShardingMistake
        eval_time: 50m
        exp_alerts:
          - exp_labels: {severity: warning, kind: empty_shard, subject: sdd, message: sdd has no hosts}
            exp_annotations:
              summary: "sdd has no hosts. `shardsched status` lists every such mistake."
      - alertname: ShardschedRequestsFailing
        eval_time: 50m
        exp_alerts:
          - exp_labels: {severity: critical, shard: a}
            exp_annotations:
              summary: 33.33% of the requests for the shard a end in an error. `shardsched history --refused` gives the causes.

  - name: requests fail before they reach a shard
    interval: 1m
    input_series:
      - {series: 'shardsched_requests_total{result="unreachable"}', values: 0+10x60}
    alert_rule_test:
      - alertname: ShardschedRequestsFailing
        eval_time: 50m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: 100% of the requests that have no shard end in an error. `shardsched history --refused` gives the causes.
