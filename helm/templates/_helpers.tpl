{{- define "moorline.name" -}}
{{- ternary .Release.Name (printf "%s-moorline" .Release.Name) (contains "moorline" .Release.Name) | trunc 52 | trimSuffix "-" -}}
{{- end }}

{{/* For cluster-wide objects. `moorline serve` finds its webhook configurations by this name. */}}
{{- define "moorline.globalName" -}}
{{ include "moorline.name" . }}-{{ .Release.Namespace }}
{{- end }}

{{- define "moorline.labels" -}}
app.kubernetes.io/name: moorline
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{- define "moorline.selector" -}}
app.kubernetes.io/name: moorline
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/component: server
{{- end }}

{{/* Takes the root and a suffix for the name. */}}
{{- define "moorline.metadata" -}}
name: {{ include "moorline.name" (first .) }}{{ last . }}
namespace: {{ (first .).Release.Namespace | quote }}
labels: {{- include "moorline.labels" (first .) | nindent 2 }}
{{- end }}

{{- define "moorline.globalMetadata" -}}
name: {{ include "moorline.globalName" (first .) }}{{ last . }}
labels: {{- include "moorline.labels" (first .) | nindent 2 }}
{{- end }}

{{/* Takes the root and a value, which consul-k8s's chart would have as a templated string. */}}
{{- define "moorline.yaml" -}}
{{- if kindIs "string" (last .) }}{{ tpl (last .) (first .) | trim }}{{ else }}{{ toYaml (last .) }}{{ end -}}
{{- end }}

{{/* The Secret with a serving certificate that is not our own; empty if there is none. */}}
{{- define "moorline.providedSecret" -}}
{{- with .Values.webhook.tls }}{{ .secretName | default (ternary (printf "%s-tls" (include "moorline.name" $)) "" (not (empty .certManager.issuerRef))) }}{{ end -}}
{{- end }}

{{- define "moorline.consulAddress" -}}
{{ ternary (printf "http://%s-consul.%s.svc:8500" (include "moorline.name" .) .Release.Namespace) .Values.consul.address .Values.consul.throwaway.enabled }}
{{- end }}

{{/* AKS would add its own namespaces to the selector, and the next upgrade would then end in a conflict. */}}
{{- define "moorline.namespaceSelector" -}}
{{- $selector := include "moorline.yaml" (list . (.Values.connectInject.namespaceSelector | default dict)) | fromYaml -}}
{{- with $selector.Error }}{{ fail (printf "connectInject.namespaceSelector is no YAML: %s" .) }}{{ end -}}
{{- $notOfAks := dict "key" "kubernetes.azure.com/managedby" "operator" "NotIn" "values" (list "aks") -}}
{{- set $selector "matchExpressions" (append ($selector.matchExpressions | default list) $notOfAks) | toYaml -}}
{{- end }}

{{- define "moorline.webhookMetadata" -}}
{{ include "moorline.globalMetadata" (list . "") }}
annotations:
  admissions.enforcer/disabled: "true"
  moorline.dev/cluster-id: {{ quote .Values.clusterId }}
{{- end }}

{{/* Empty for no. `helm upgrade --reuse-values` leaves out the values that the earlier chart did not have. */}}
{{- define "moorline.servesResources" -}}
{{- if (.Values.customResources).enabled }}true{{ end -}}
{{- end }}

{{- define "moorline.valuesJson" -}}
{{- $values := deepCopy .Values -}}
{{- $_ := set $values.consul "address" (include "moorline.consulAddress" .) -}}
{{- $_ := set $values.webhook.tls "secretName" (include "moorline.providedSecret" .) -}}
{{- $_ := set $values.consul.tls.caCert "namespace" .Release.Namespace -}}
{{- $_ := set $values.connectInject "namespaceSelector" (include "moorline.namespaceSelector" . | fromYaml) -}}
{{- if and (include "moorline.servesResources" .) (not .Values.customResources.operatorNamespaces) -}}
{{- $_ := set $values.customResources "operatorNamespaces" (list .Release.Namespace .Values.consul.namespace | uniq) -}}
{{- end -}}
{{- toPrettyJson $values -}}
{{- end }}

{{/* What the server's pods and the Jobs' share. */}}
{{- define "moorline.pod" -}}
securityContext:
  runAsNonRoot: true
  seccompProfile: {type: RuntimeDefault}
enableServiceLinks: false
{{- with .Values.imagePullSecrets }}
imagePullSecrets: {{- toYaml . | nindent 2 }}
{{- end }}
{{- with .Values.connectInject.priorityClassName }}
priorityClassName: {{ quote . }}
{{- end }}
{{- $nodeSelector := include "moorline.yaml" (list . (.Values.connectInject.nodeSelector | default dict)) | fromYaml }}
nodeSelector: {{- merge $nodeSelector (dict "kubernetes.io/os" "linux") | toYaml | nindent 2 }}
{{- range $key := list "tolerations" "affinity" }}
{{- with get $.Values.connectInject $key }}
{{ $key }}: {{- include "moorline.yaml" (list $ .) | nindent 2 }}
{{- end }}
{{- end }}
{{- end }}

{{- define "moorline.container" -}}
image: {{ printf "%s:%s" .Values.image.repository .Values.image.tag | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
command: [/bin/moorline]
terminationMessagePolicy: FallbackToLogsOnError
resources: {{- toYaml .Values.connectInject.resources | nindent 2 }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
volumeMounts:
  - {name: settings, mountPath: /etc/moorline, readOnly: true}
{{- end }}

{{- define "moorline.env" -}}
- {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
- {name: POD_NAMESPACE, valueFrom: {fieldRef: {fieldPath: metadata.namespace}}}
- {name: POD_UID, valueFrom: {fieldRef: {fieldPath: metadata.uid}}}
{{- if .Values.consul.tls.caCert.secretName }}
- {name: CONSUL_CACERT, value: /etc/moorline/consul-ca.crt}
{{- end }}
{{- if .Values.consul.tls.clientCert.secretName }}
- {name: CONSUL_CLIENT_CERT, value: /etc/moorline/client.crt}
- {name: CONSUL_CLIENT_KEY, value: /etc/moorline/client.key}
{{- end }}
{{- end }}

{{/* The sources of the volume at /etc/moorline, beside its ConfigMap. */}}
{{- define "moorline.sources" -}}
{{- with .Values.consul.tls.caCert }}{{ if .secretName }}
- secret: {name: {{ quote .secretName }}, items: [{key: {{ .secretKey | default "tls.crt" | quote }}, path: consul-ca.crt}]}
{{- end }}{{ end }}
{{- with .Values.consul.tls.clientCert.secretName }}
- secret: {name: {{ quote . }}, items: [{key: tls.crt, path: client.crt}, {key: tls.key, path: client.key}]}
{{- end }}
{{- end }}

{{/* CEL: whether the request's namespace is in the mesh. */}}
{{- define "moorline.namespaceCondition" -}}
{{- $allowed := .Values.connectInject.k8sAllowNamespaces }}
{{- if kindIs "invalid" $allowed }}{{ $allowed = list "*" }}{{ end -}}
!(request.namespace in {{ concat (list "kube-system" "kube-public") (.Values.connectInject.k8sDenyNamespaces | default list) | toJson }})
{{- if not (has "*" $allowed) }} && request.namespace in {{ toJson $allowed }}{{ end }}
{{- end }}
