{{- $acls := .Values.consul.acls }}
{{- $hasReviewer := dig "reviewer" true $acls }}
{{- if and $acls.bootstrapToken.secretName (not $acls.enabled) }}
{{- fail "consul.acls.bootstrapToken is set, but consul.acls.enabled is false" }}
{{- end }}
{{- if and $acls.bootstrapToken.secretName (not $hasReviewer) }}
{{- fail "consul.acls.bootstrapToken sets up an auth method, which needs consul.acls.reviewer" }}
{{- end }}
{{- if and $acls.enabled $hasReviewer }}
{{- $name := include "moorline.name" . }}
# The account with which Consul's servers check the tokens of pods that log in.
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "moorline.metadata" (list . "-reviewer") | nindent 2 }}
---
apiVersion: v1
kind: Secret
type: kubernetes.io/service-account-token
metadata: {{- include "moorline.metadata" (list . "-reviewer") | nindent 2 }}
  annotations: {kubernetes.io/service-account.name: {{ $name }}-reviewer}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {{- include "moorline.globalMetadata" (list . "-reviewer") | nindent 2 }}
rules:
  - {apiGroups: [authentication.k8s.io], resources: [tokenreviews], verbs: [create]}
  - {apiGroups: [""], resources: [serviceaccounts], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {{- include "moorline.globalMetadata" (list . "-reviewer") | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ include "moorline.globalName" . }}-reviewer}
subjects: [{kind: ServiceAccount, name: {{ $name }}-reviewer, namespace: {{ quote .Release.Namespace }}}]
{{- if $acls.bootstrapToken.secretName }}
---
apiVersion: batch/v1
kind: Job
metadata: {{- include "moorline.metadata" (list . "-acl-setup") | nindent 2 }}
  annotations:
    helm.sh/hook: post-install,post-upgrade
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  backoffLimit: 1
  template:
    metadata:
      labels: {{- include "moorline.labels" . | nindent 8 }}
      annotations: {consul.hashicorp.com/connect-inject: "false"}
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      {{- include "moorline.pod" . | nindent 6 }}
      containers:
        - name: acl-setup
          {{- include "moorline.container" . | nindent 10 }}
          args:
            - acl-setup
            - --values=/etc/moorline/values.json
            - --name={{ $name }}
            - --reviewer=/etc/moorline/reviewer
            - {{ printf "--kubernetes-host=%s" $acls.kubernetesHost | quote }}
          env:
            {{- include "moorline.env" . | nindent 12 }}
            - {name: CONSUL_HTTP_TOKEN_FILE, value: /etc/moorline/token}
      volumes:
        - name: settings
          projected:
            sources:
              - configMap: {name: {{ $name }}}
              {{- include "moorline.sources" . | nindent 14 }}
              - secret:
                  name: {{ quote $acls.bootstrapToken.secretName }}
                  items: [{key: {{ $acls.bootstrapToken.secretKey | default "token" | quote }}, path: token}]
              - secret:
                  name: {{ $name }}-reviewer
                  items: [{key: token, path: reviewer/token}, {key: ca.crt, path: reviewer/ca.crt}]
{{- end }}
{{- end }}
