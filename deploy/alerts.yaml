# Prometheus rules. docs/operations.md has the remedy for each.
groups:
  - name: hopgate
    rules:
      - alert: HopgateAbsent
        expr: absent(hopgate_route_healthy)
        for: 5m
        labels: {severity: critical}
        annotations: {summary: No gateway reports a route}
      - alert: HopgateRouteFailing
        expr: min by (role, route) (hopgate_route_healthy) == 0
        for: 5m
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.route }} is not being forwarded"}
      - alert: HopgateBreakerOpen
        expr: max by (role, route) (max_over_time(hopgate_breaker_state[1m])) == 2
        for: 3m
        labels: {severity: warning}
        annotations: {summary: "AWS keeps failing for {{ $labels.route }}"}
      - alert: HopgateBacklogGrowing
        expr: |
          max by (role, route) (hopgate_broker_ready_messages{role=~"live|take"}) > 10000
          and max by (role, route) (deriv(hopgate_broker_ready_messages[10m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "Messages for {{ $labels.route }} pile up in RabbitMQ"}
      - alert: HopgateMessagesParked
        expr: max(hopgate_broker_ready_messages{role="parked"}) > 0
        for: 1m
        labels: {severity: warning}
        annotations: {summary: "{{ $value }} messages are parked"}
      - alert: HopgateThrottled
        expr: sum by (role, route) (rate(hopgate_aws_errors_total{kind="throttled"}[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "AWS throttles {{ $labels.route }}"}
      - alert: HopgateDrift
        expr: |
          max by (route) (hopgate_drift_bindings) > 0
          or sum by (route) (increase(hopgate_drift_messages_total[15m])) > 0
        for: 1m
        labels: {severity: warning}
        annotations: {summary: "An application has bound {{ $labels.route }} again"}
      - alert: HopgateOrderAtRisk
        expr: sum by (route) (increase(hopgate_prioritised_messages_total{role="live"}[15m])) > 0
        labels: {severity: warning}
        annotations: {summary: "Ordered messages on {{ $labels.route }} have priorities"}
      - alert: HopgateMirrorIncomplete
        expr: |
          sum by (route) (increase(hopgate_shed_messages_total[15m])) > 0
          or sum by (route) (increase(hopgate_unsendable_messages_total{role="mirror"}[15m])) > 0
        labels: {severity: info}
        annotations: {summary: "The mirror of {{ $labels.route }} lacks copies"}
      - alert: HopgateConsumerFailing
        expr: max by (queue) (hopgate_consumer_verdict{side="live", verdict="failing"}) == 1
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "The SQS consumer of {{ $labels.queue }} fails"}
      - alert: HopgateConsumerAbsent
        expr: max by (queue) (hopgate_consumer_verdict{side="live", verdict="absent"}) == 1
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "Nobody reads the SQS queue of {{ $labels.queue }}"}
      - alert: HopgateDeadLettersGrowing
        expr: max by (queue) (delta(hopgate_sqs_dead_letter_messages{side="live"}[15m])) > 0
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.queue }} has new dead letters"}
