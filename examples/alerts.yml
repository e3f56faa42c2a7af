# Alert rules for Prometheus, on what ring.metrics() returns. Scrape every node: see docs/monitoring.md.
# With several clusters, add the label that tells them apart to each "by".
groups:
  - name: pg_ring
    rules:
      - alert: RingNotScraped
        expr: absent(pg_ring_info)
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: No node reports any metrics

      - alert: RingNodeNotReady
        expr: pg_ring_ready == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} cannot serve at quorum. The row this_node of its ring.health says why"

      - alert: RingNodeDown
        expr: min by (node) (pg_ring_node_up) == 0
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "Node {{ $labels.node }} does not answer some or all of the others"

      # this_node and nodes have the two rules above.
      - alert: RingCheckFails
        expr: min by (check) (pg_ring_health_ok{check!~"this_node|nodes"}) == 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "The check {{ $labels.check }} fails. ring.health has the cause and the next step"

      - alert: RingTransactionUndecided
        expr: pg_ring_undecided_age_seconds > 60
        labels: { severity: critical }
        annotations:
          summary: "A transaction on {{ $labels.instance }} cannot be decided, and its rows cannot be read at quorum"

      - alert: RingOutboxFilling
        expr: pg_ring_outbox_bytes / pg_ring_outbox_limit_bytes > 0.5
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "The outbox of {{ $labels.instance }} is half full"

      - alert: RingBacklogOld
        expr: pg_ring_backlog_age_seconds > 3600
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} has owed node {{ $labels.node }} writes for over an hour"

      - alert: RingRepairOverdue
        expr: pg_ring_last_repair_age_seconds > 7 * 86400
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} has finished no pass of repair for a week"

      - alert: RingClockDrifting
        expr: abs(pg_ring_clock_offset_seconds) > 10
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "The clock of {{ $labels.instance }} is off. At a minute it stops taking writes"

      - alert: RingRequestsFailing
        expr: >
          rate(pg_ring_request_errors_total{kind!="peer"}[5m])
            / rate(pg_ring_request_duration_seconds_count[5m]) > 0.01
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "Over 1% of {{ $labels.kind }} requests fail on {{ $labels.instance }}"

      - alert: RingRequestsSlow
        expr: >
          histogram_quantile(0.99,
            rate(pg_ring_request_duration_seconds_bucket{kind=~"read|commit"}[5m])) > 0.5
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "Over 1% of {{ $labels.kind }} requests take half a second on {{ $labels.instance }}"
