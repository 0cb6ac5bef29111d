{{- with .Values.consul }}{{ if .throwaway.enabled }}
{{- if or .acls.enabled .tls.caPem .tls.caCert.secretName $.Values.purgeOnUninstall }}
{{- fail "the throwaway Consul has neither ACLs nor TLS, and goes with the release: unset consul.acls, consul.tls and purgeOnUninstall" }}
{{- end }}
{{- $selector := include "moorline.selector" $ | replace "component: server" "component: consul" }}
apiVersion: v1
kind: Service
metadata: {{- include "moorline.metadata" (list $ "-consul") | nindent 2 }}
spec:
  selector: {{- $selector | nindent 4 }}
  ports:
    - {name: http, port: 8500}
    - {name: grpc, port: {{ .grpcPort }}, targetPort: 8502}
---
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "moorline.metadata" (list $ "-consul") | nindent 2 }}
spec:
  strategy: {type: Recreate}
  selector:
    matchLabels: {{- $selector | nindent 6 }}
  template:
    metadata:
      labels: {{- $selector | nindent 8 }}
      annotations: {consul.hashicorp.com/connect-inject: "false"}
    spec:
      automountServiceAccountToken: false
      {{- include "moorline.pod" $ | nindent 6 }}
      containers:
        - name: consul
          image: {{ quote .throwaway.image }}
          command: [consul, agent, -dev, -node=consul, -client=0.0.0.0, -log-level=info, "-hcl=disable_update_check = true"]
          readinessProbe:
            httpGet: {path: /v1/connect/ca/roots, port: 8500}
            periodSeconds: 2
          resources:
            requests: {cpu: 50m, memory: 128Mi}
          securityContext:
            runAsUser: 100
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
{{- end }}{{ end }}
