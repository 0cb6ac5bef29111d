{{- with .Values.metrics.serviceMonitor }}{{ if .enabled }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata: {{- include "moorline.metadata" (list $ "") | nindent 2 }}
    {{- with .labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  # The alert rules expect job="moorline".
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels: {app.kubernetes.io/name: moorline, app.kubernetes.io/instance: {{ quote $.Release.Name }}}
  endpoints:
    - {port: status, path: /metrics}
{{- end }}{{ end }}
{{- with .Values.metrics.prometheusRule }}{{ if .enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: {{- include "moorline.metadata" (list $ "") | nindent 2 }}
    {{- with .labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec: {{- $.Files.Get "alerts.yaml" | nindent 2 }}
{{- end }}{{ end }}
{{- with .Values.metrics.grafanaDashboard }}{{ if .enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata: {{- include "moorline.metadata" (list $ "-dashboard") | nindent 2 }}
    {{- merge (dict) (.labels | default dict) (dict "grafana_dashboard" "1") | toYaml | nindent 4 }}
data:
  moorline.json: {{ $.Files.Get "dashboard.json" | quote }}
{{- end }}{{ end }}
