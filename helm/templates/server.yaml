{{- $name := include "moorline.name" . }}
{{- $acls := .Values.consul.acls }}
{{- if and (contains "https://" .Values.consul.address) (not .Values.consul.tls.caPem) (not .Values.consul.tls.caCert.secretName) }}
{{- fail "consul.address is https, and the image has no CA certificates: set consul.tls.caCert.secretName or consul.tls.caPem" }}
{{- end }}
{{- range $key := list "acls" "adminPartitions" "consulAPITimeout" "datacenter" "domain" "dualStack" "enableConsulNamespaces" "imageConsulDataplane" "imageK8S" "logJSON" "logLevel" "metrics" "openshift" "tls" }}
{{- /* A subchart is handed the globals of its parent, which are not meant for it. */}}
{{- if and (hasKey ($.Values.global | default dict) $key) (not (contains "/charts/" $.Template.Name)) }}
{{- fail (printf "global.%s is a value of consul-k8s that this chart does not read; docs/migrating.md has what stands for it" $key) }}
{{- end }}
{{- end }}
{{- /* `helm upgrade --reuse-values` leaves out the defaults of values that the earlier chart did not have. */}}
{{- $port := .Values.webhook.port | default 8443 | int }}
{{- $statusPort := .Values.webhook.statusPort | default 8080 | int }}
{{- if ne (list $port $statusPort 8444 | uniq | len) 3 }}
{{- fail "webhook.port and webhook.statusPort must differ from each other, and from the discovery stream's 8444" }}
{{- end }}
{{- if and .Values.webhook.hostNetwork (has 10250 (list $port $statusPort)) }}
{{- fail "with webhook.hostNetwork, port 10250 is the kubelet's: choose another" }}
{{- end }}
apiVersion: v1
kind: ConfigMap
metadata: {{- include "moorline.metadata" (list . "") | nindent 2 }}
data:
  values.json: | {{- include "moorline.valuesJson" . | nindent 4 }}
---
apiVersion: v1
kind: Service
metadata: {{- include "moorline.metadata" (list . "") | nindent 2 }}
spec:
  selector: {{- include "moorline.selector" . | nindent 4 }}
  ports:
    - {name: webhook, port: 443, targetPort: webhook}
    - {name: status, port: 8080, targetPort: status}
    - {name: discovery, port: 8444, targetPort: discovery}
---
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "moorline.metadata" (list . "") | nindent 2 }}
spec:
  replicas: {{ .Values.connectInject.replicas }}
  strategy:
    {{- if .Values.webhook.hostNetwork }}
    # A further pod may find no node with its ports free.
    rollingUpdate: {maxUnavailable: 1, maxSurge: 0}
    {{- else }}
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
    {{- end }}
  selector:
    matchLabels: {{- include "moorline.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "moorline.selector" . | nindent 8 }}
      annotations:
        consul.hashicorp.com/connect-inject: "false"
        checksum/values: {{ include "moorline.valuesJson" . | sha256sum }}
        {{- with .Values.connectInject.annotations }}
        {{- include "moorline.yaml" (list $ .) | nindent 8 }}
        {{- end }}
    spec:
      serviceAccountName: {{ $name }}
      {{- if .Values.webhook.hostNetwork }}
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      {{- end }}
      {{- include "moorline.pod" . | nindent 6 }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "moorline.selector" . | nindent 14 }}
      containers:
        - name: moorline
          {{- include "moorline.container" . | nindent 10 }}
          args:
            - serve
            - --values=/etc/moorline/values.json
            - --name={{ $name }}
            - --port={{ $port }}
            - --status-port={{ $statusPort }}
            - --discovery-port=8444
          env:
            {{- include "moorline.env" . | nindent 12 }}
            {{- if $acls.token.secretName }}
            - {name: CONSUL_HTTP_TOKEN_FILE, value: /etc/moorline/token}
            {{- else if $acls.enabled }}
            - {name: CONSUL_LOGIN_AUTH_METHOD, value: {{ quote $acls.authMethod }}}
            - {name: CONSUL_LOGIN_BEARER_TOKEN_FILE, value: /var/run/secrets/kubernetes.io/serviceaccount/token}
            {{- end }}
          ports:
            - {name: webhook, containerPort: {{ $port }}}
            - {name: status, containerPort: {{ $statusPort }}}
            - {name: discovery, containerPort: 8444}
          readinessProbe:
            httpGet: {path: /readyz, port: status}
            periodSeconds: 2
            timeoutSeconds: 2
          # The status port opens once the API server has answered, and its absence is no reason for a restart.
          startupProbe:
            httpGet: {path: /healthz, port: status}
            periodSeconds: 1
            failureThreshold: 300
          livenessProbe:
            httpGet: {path: /healthz, port: status}
            timeoutSeconds: 5
      volumes:
        - name: settings
          projected:
            sources:
              - configMap: {name: {{ $name }}}
              {{- include "moorline.sources" . | nindent 14 }}
              {{- with $acls.token.secretName }}
              - secret: {name: {{ quote . }}, items: [{key: {{ $acls.token.secretKey | default "token" | quote }}, path: token}]}
              {{- end }}
{{- if .Values.connectInject.disruptionBudget.enabled }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "moorline.metadata" (list . "") | nindent 2 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{- include "moorline.selector" . | nindent 6 }}
{{- end }}
