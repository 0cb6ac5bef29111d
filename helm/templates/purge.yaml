{{- /* After the release has gone, so that no controller puts the entries back. It therefore brings all that it needs. */}}
{{- define "moorline.afterUninstall" -}}
annotations:
  helm.sh/hook: post-delete
  helm.sh/hook-weight: {{ quote . }}
  helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
{{- end }}
{{- if .Values.purgeOnUninstall }}
{{- $name := printf "%s-purge" (include "moorline.name" .) }}
{{- $acls := .Values.consul.acls }}
{{- $token := ternary $acls.bootstrapToken $acls.token (not (empty $acls.bootstrapToken.secretName)) }}
{{- if and $acls.enabled (not $token.secretName) }}
{{- fail "purgeOnUninstall runs when nothing can log in any more: set consul.acls.bootstrapToken or consul.acls.token" }}
{{- end }}
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "moorline.metadata" (list . "-purge") | nindent 2 }}
  {{- include "moorline.afterUninstall" 0 | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {{- include "moorline.globalMetadata" (list . "-purge") | nindent 2 }}
  {{- include "moorline.afterUninstall" 0 | nindent 2 }}
rules:
  - {apiGroups: [""], resources: [namespaces], resourceNames: [kube-system], verbs: [get]}
  - {apiGroups: [admissionregistration.k8s.io], resources: [mutatingwebhookconfigurations], verbs: [list]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {{- include "moorline.globalMetadata" (list . "-purge") | nindent 2 }}
  {{- include "moorline.afterUninstall" 0 | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ include "moorline.globalName" . }}-purge}
subjects: [{kind: ServiceAccount, name: {{ $name }}, namespace: {{ quote .Release.Namespace }}}]
---
apiVersion: v1
kind: ConfigMap
metadata: {{- include "moorline.metadata" (list . "-purge") | nindent 2 }}
  {{- include "moorline.afterUninstall" 0 | nindent 2 }}
data:
  values.json: | {{- include "moorline.valuesJson" . | nindent 4 }}
---
apiVersion: batch/v1
kind: Job
metadata: {{- include "moorline.metadata" (list . "-purge") | nindent 2 }}
  {{- include "moorline.afterUninstall" 1 | nindent 2 }}
spec:
  backoffLimit: 2
  template:
    metadata:
      labels: {{- include "moorline.labels" . | nindent 8 }}
      annotations: {consul.hashicorp.com/connect-inject: "false"}
    spec:
      restartPolicy: Never
      serviceAccountName: {{ $name }}
      {{- include "moorline.pod" . | nindent 6 }}
      containers:
        - name: purge
          {{- include "moorline.container" . | nindent 10 }}
          # The release is gone by now, so a refusal would only leave its entries behind for good.
          args: [purge, --values=/etc/moorline/values.json, --yes, --force]
          env:
            {{- include "moorline.env" . | nindent 12 }}
            {{- if $token.secretName }}
            - {name: CONSUL_HTTP_TOKEN_FILE, value: /etc/moorline/token}
            {{- end }}
      volumes:
        - name: settings
          projected:
            sources:
              - configMap: {name: {{ $name }}}
              {{- include "moorline.sources" . | nindent 14 }}
              {{- with $token.secretName }}
              - secret: {name: {{ quote . }}, items: [{key: {{ $token.secretKey | default "token" | quote }}, path: token}]}
              {{- end }}
{{- end }}
