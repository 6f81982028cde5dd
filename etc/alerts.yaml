# Prometheus alert rules. Each summary says what to do, and docs/monitoring.md lists the metrics.
# Every router exports the workers' and the ledger's series, so those are reduced with max, never summed.
groups:
  - name: shardsched
    rules:
      - alert: ShardschedNoRouter
        expr: absent(shardsched_database_up)
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: >-
            No shardsched router can be scraped. Start one, or check `[status] listen` and the scrape configuration.

      - alert: ShardschedDatabaseUnreachable
        expr: shardsched_database_up == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: >-
            The router {{ $labels.instance }} cannot read the ledger. Check the database of `[database] connection`.

      - alert: ShardschedBrokerUnreachable
        expr: shardsched_broker_up == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: >-
            The router {{ $labels.instance }} cannot reach the broker. Check that RabbitMQ runs and has no memory or
            disk alarm.

      - alert: ShardschedRouterNotReady
        expr: shardsched_ready == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: >-
            The router {{ $labels.instance }} cannot answer every request. Its /readyz names the cause. Under Nova,
            start nova-scheduler if the cause will last.

      - alert: ShardschedPlacementUnreachable
        expr: shardsched_placement_up == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: >-
            The router {{ $labels.instance }} cannot use Placement. Its /readyz names the cause. Check Placement,
            Keystone and the options of `[placement]`.

      - alert: ShardschedCellUnreadable
        expr: max by (cell, name) (shardsched_cell_up) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: The hosts of the Nova cell {{ $labels.name }} get no servers. `shardsched status` names the cause.

      - alert: ShardschedShardHasNoWorker
        expr: max by (shard) (shardsched_workers) == 0 and max by (shard) (shardsched_hosts) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: >-
            No worker serves the shard {{ $labels.shard }}. Start `shardsched worker --shard {{ $labels.shard }}`.

      - alert: ShardschedRequestsFailing
        expr: |
          sum by (shard) (rate(shardsched_requests_total{result=~"shard_unavailable|deadline_exceeded|plugin_failed|unreachable|internal_error"}[5m]))
            / sum by (shard) (rate(shardsched_requests_total[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: >-
            {{ $value | humanizePercentage }} of the requests {{ with $labels.shard }}for the shard
            {{ . }}{{ else }}that have no shard{{ end }} end in an error. `shardsched history --refused` gives the
            causes.

      - alert: ShardschedWorkerSilent
        expr: max by (shard, worker) (shardsched_worker_up) == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: >-
            The worker {{ $labels.worker }} of the shard {{ $labels.shard }} is registered but does not answer. Check
            its connection to the broker, or restart it.

      - alert: ShardschedTableStale
        expr: min by (shard, worker) (shardsched_table_age_seconds) > 30
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: >-
            The worker {{ $labels.worker }} of the shard {{ $labels.shard }} has not refreshed its hosts for
            {{ $value | humanizeDuration }}. Read its log, and restart it.

      - alert: ShardschedOverloaded
        expr: sum by (shard) (rate(shardsched_requests_total{result="overloaded"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: >-
            The shard {{ $labels.shard }} rejects {{ printf "%.2f" $value }} requests a second as overloaded. Add
            workers, or slow the caller. Raise `max_calls_per_shard` or `max_requests_per_shard` only for short bursts.

      - alert: ShardschedSlow
        expr: histogram_quantile(0.99, sum by (shard, le) (rate(shardsched_request_duration_seconds_bucket[5m]))) > 5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: >-
            The slowest 1% of the requests {{ with $labels.shard }}for the shard {{ . }}{{ else }}that have no
            shard{{ end }} take about {{ $value | humanizeDuration }} or more. Add workers if requests are waiting, and
            otherwise check the plugins and the database.

      - alert: ShardschedManyLostRaces
        expr: |
          sum by (shard) (max by (shard, worker) (rate(shardsched_lost_races_total[10m])))
            / sum by (shard) (max by (shard, worker, result) (rate(shardsched_attempts_total[10m]))) > 0.25
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $value | humanizePercentage }} of the attempts in the shard {{ $labels.shard }} lose a race for a host.
            Raise `host_subset_size`, or run fewer workers.

      - alert: ShardschedManyRefusals
        expr: |
          sum by (shard) (rate(shardsched_requests_total{result="no_valid_host"}[15m]))
            / sum by (shard) (rate(shardsched_requests_total[15m])) > 0.1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $value | humanizePercentage }} of the requests {{ with $labels.shard }}for the shard
            {{ . }}{{ else }}that have no shard{{ end }} find no host. `shardsched history --refused` gives the causes.

      - alert: ShardschedShardNearlyFull
        expr: |
          max by (shard, resource) (shardsched_resource_used)
            / max by (shard, resource) (shardsched_resource_capacity) > 0.9
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: >-
            The shard {{ $labels.shard }} uses {{ $value | humanizePercentage }} of its {{ $labels.resource }}. Add
            hosts to it, or give its route a fallback. `shardsched capacity` counts what still fits.

      - alert: ShardschedShardingMistake
        expr: max by (kind, subject, message) (shardsched_sharding_mistakes{kind!~"stale_mirror|dead_cell"}) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.message }}. `shardsched status` lists every such mistake."

      - alert: ShardschedMirrorBehind
        expr: min(shardsched_mirror_age_seconds) > 60
        labels: {severity: critical}
        annotations:
          summary: The mirror of Nova's databases is over a minute old. `shardsched status` names the cause.

      - alert: ShardschedLoadStale
        expr: sum by (shard) (max by (shard, state) (shardsched_load_hosts{state!="fresh"})) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $value }} hosts of the shard {{ $labels.shard }} have no fresh load, so instances are placed on them by
            allocations. `shardsched host load` lists them.

      - alert: ShardschedHistoryIncomplete
        expr: increase(shardsched_history_dropped_total[15m]) > 0
        labels: {severity: info}
        annotations:
          summary: >-
            The router {{ $labels.instance }} could not record some decisions, so `why` will not know them. Check
            whether the database is slow or unreachable.
