{{- $cni := .Values.connectInject.cni | default dict }}
{{- $isOurs := and $cni.enabled (eq ($cni.provider | default "") "moorline") }}
{{- if and $cni.multus $cni.enabled (not $isOurs) }}
{{- fail "connectInject.cni.multus needs connectInject.cni.provider=moorline" }}
{{- end }}
{{- if $isOurs }}
{{- $name := printf "%s-cni" (include "moorline.name" .) }}
{{- $global := printf "%s-cni" (include "moorline.globalName" .) }}
{{- $namespace := $cni.namespace | default .Release.Namespace }}
{{- $binDir := $cni.cniBinDir | default "/opt/cni/bin" | clean }}
{{- $netDir := $cni.cniNetDir | default "/etc/cni/net.d" | clean }}
{{- $labels := include "moorline.labels" . }}
{{- $selector := dict "app.kubernetes.io/name" "moorline" "app.kubernetes.io/instance" .Release.Name "app.kubernetes.io/component" "cni" }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}
  namespace: {{ quote $namespace }}
  labels: {{- $labels | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {{- include "moorline.globalMetadata" (list . "-cni") | nindent 2 }}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [list, watch]}
  - {apiGroups: [apps], resources: [daemonsets], resourceNames: [{{ $name }}], verbs: [list, watch]}
  - {apiGroups: [""], resources: [namespaces], resourceNames: [{{ quote $namespace }}], verbs: [get]}
  - {apiGroups: [security.openshift.io], resources: [securitycontextconstraints], resourceNames: [privileged], verbs: [use]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {{- include "moorline.globalMetadata" (list . "-cni") | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $global }}}
subjects: [{kind: ServiceAccount, name: {{ $name }}, namespace: {{ quote $namespace }}}]
---
# GKE admits a pod of this priority class only in a namespace that has a quota for it.
apiVersion: v1
kind: ResourceQuota
metadata:
  name: {{ $name }}
  namespace: {{ quote $namespace }}
  labels: {{- $labels | nindent 4 }}
spec:
  hard: {pods: 1M}
  scopeSelector:
    matchExpressions: [{scopeName: PriorityClass, operator: In, values: [system-node-critical]}]
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ $name }}
  namespace: {{ quote $namespace }}
  labels: {{- $labels | nindent 4 }}
spec:
  selector:
    matchLabels: {{- toYaml $selector | nindent 6 }}
  updateStrategy:
    rollingUpdate: {maxUnavailable: 10%}
  template:
    metadata:
      labels: {{- toYaml $selector | nindent 8 }}
      annotations: {consul.hashicorp.com/connect-inject: "false"}
    spec:
      serviceAccountName: {{ $name }}
      # On the node's network it starts whatever is wrong with the node's CNI, and so can put that right.
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      # It reaches a waiting pod's network through that pod's process.
      hostPID: true
      priorityClassName: system-node-critical
      nodeSelector: {kubernetes.io/os: linux}
      tolerations: [{operator: Exists}]
      enableServiceLinks: false
      {{- with .Values.imagePullSecrets }}
      imagePullSecrets: {{- toYaml . | nindent 8 }}
      {{- end }}
      containers:
        - name: cni
          image: {{ printf "%s:%s" .Values.image.repository .Values.image.tag | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: [/bin/moorline]
          args:
            - cni
            - --name={{ $name }}
            - {{ printf "--bin-dir=%s" $binDir | quote }}
            - {{ printf "--net-dir=%s" $netDir | quote }}
            {{- if $cni.multus }}
            - --multus
            {{- end }}
          env:
            - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            - {name: POD_NAMESPACE, valueFrom: {fieldRef: {fieldPath: metadata.namespace}}}
            - {name: MOORLINE_LOG_LEVEL, value: {{ quote .Values.logLevel }}}
            - {name: MOORLINE_LOG_JSON, value: {{ quote .Values.logJson }}}
          terminationMessagePolicy: FallbackToLogsOnError
          resources: {{- $cni.resources | default (dict "requests" (dict "cpu" "10m" "memory" "32Mi") "limits" (dict "memory" "256Mi")) | toYaml | nindent 12 }}
          securityContext: {privileged: true, runAsUser: 0, runAsGroup: 0, readOnlyRootFilesystem: true}
          readinessProbe:
            exec: {command: [/bin/moorline, cni-ready]}
            initialDelaySeconds: 1
            timeoutSeconds: 5
          volumeMounts:
            - {name: status, mountPath: /run/moorline}
            - {name: bin-dir, mountPath: {{ printf "/host%s" $binDir | quote }}}
            - {name: net-dir, mountPath: {{ printf "/host%s" $netDir | quote }}}
      volumes:
        - {name: status, emptyDir: {medium: Memory}}
        - {name: bin-dir, hostPath: {path: {{ quote $binDir }}, type: DirectoryOrCreate}}
        - {name: net-dir, hostPath: {path: {{ quote $netDir }}, type: DirectoryOrCreate}}
{{- if $cni.multus }}
---
# OpenShift lets the pods of every namespace use a definition that is in `default`.
apiVersion: k8s.cni.cncf.io/v1
kind: NetworkAttachmentDefinition
metadata:
  name: moorline-cni
  namespace: default
  labels: {{- $labels | nindent 4 }}
spec:
  config: {{ dict "cniVersion" "0.3.1" "name" "moorline-cni" "type" "moorline-cni" "rulesDir" (printf "%s/moorline-cni" $netDir) | toJson | quote }}
{{- end }}
{{- end }}
