groups:
  - name: moorline
    rules:
      - alert: MoorlineNoLeader
        expr: absent(moorline_leader == 1)
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: No Moorline replica leads, so Consul's entries are frozen and new mesh pods wait in Init.
      - alert: MoorlineWebhookDown
        expr: absent(up{job="moorline"} == 1)
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: No Moorline replica answers, so pods that ask for injection cannot be created.
      - alert: MoorlineCatalogBehind
        expr: max(moorline_pending_write_age_seconds) > 60
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: Writes to Consul have been pending for over a minute. The leader's log says why.
      - alert: MoorlineResourcesNotSynced
        expr: sum(moorline_custom_resources{synced="false"}) + sum(moorline_undeleted_config_entries) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Consul does not have what some custom resources say. moorline check --live and the leader's log say why.
      - alert: MoorlineSuccessorsWillFail
        expr: sum(moorline_pods_with_failing_successors) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Pods are running whose replacements will not start. moorline check --live names them.
      - alert: MoorlinePodsBlocked
        expr: sum by (verdict) (moorline_pods{verdict!="ok"}) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Pods that ask for the mesh are not in it. Their Events give the fix.
      - alert: MoorlineSidecarsWithoutStream
        expr: max(moorline_discovery_sidecars) - sum(moorline_discovery_sidecars_served) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Sidecars have lost their discovery stream, and read Consul themselves. moorline check --live names them.
      - alert: MoorlineRequestsFailing
        expr: sum by (target) (rate(moorline_request_errors_total[5m])) > 0.2
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Moorline's requests to Consul or to the API server keep failing.
      - alert: MoorlineCertificateExpiring
        expr: min(moorline_webhook_certificate_expiry_timestamp_seconds) - time() < 86400
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: The webhook's certificate is missing, or has less than a day left and was not renewed.
