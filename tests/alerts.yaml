# For `promtool test rules`.
rule_files: [../helm/alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'moorline_leader{pod="a"}', values: 1+0x2 0+0x10}
      - {series: 'moorline_leader{pod="b"}', values: 0+0x13}
      - {series: 'moorline_pods_with_failing_successors{pod="a"}', values: 0+0x2 2+0x10}
    alert_rule_test:
      - {eval_time: 2m, alertname: MoorlineNoLeader, exp_alerts: []}
      - eval_time: 5m
        alertname: MoorlineNoLeader
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: No Moorline replica leads, so Consul's entries are frozen and new mesh pods wait in Init.
      - {eval_time: 5m, alertname: MoorlineSuccessorsWillFail, exp_alerts: []}
      - eval_time: 10m
        alertname: MoorlineSuccessorsWillFail
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: Pods are running whose replacements will not start. moorline check --live names them.
  - interval: 1m
    input_series:
      - {series: 'moorline_discovery_sidecars{pod="a"}', values: 10+0x30}
      - {series: 'moorline_discovery_sidecars{pod="b"}', values: 10+0x30}
      - {series: 'moorline_discovery_sidecars_served{pod="a"}', values: 6+0x30}
      - {series: 'moorline_discovery_sidecars_served{pod="b"}', values: 4+0x14 3+0x15}
    alert_rule_test:
      - {eval_time: 20m, alertname: MoorlineSidecarsWithoutStream, exp_alerts: []}
      - eval_time: 26m
        alertname: MoorlineSidecarsWithoutStream
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: Sidecars have lost their discovery stream, and read Consul themselves. moorline check --live names them.
  - interval: 1m
    input_series:
      - {series: 'moorline_custom_resources{pod="a", synced="true"}', values: 5+0x30}
      - {series: 'moorline_custom_resources{pod="a", synced="false"}', values: 0+0x14 1+0x15}
      - {series: 'moorline_undeleted_config_entries{pod="a"}', values: 0+0x30}
    alert_rule_test:
      - {eval_time: 20m, alertname: MoorlineResourcesNotSynced, exp_alerts: []}
      - eval_time: 26m
        alertname: MoorlineResourcesNotSynced
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: Consul does not have what some custom resources say. moorline check --live and the leader's log say why.
