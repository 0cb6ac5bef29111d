{{- /* caBundle is left out: the server publishes it, and an upgrade then has nothing to reset. */}}
{{- $inject := .Values.connectInject }}
{{- /* CEL: every term of a pod's required node affinity names Windows. */}}
{{- $terms := "object.spec.?affinity.?nodeAffinity.?requiredDuringSchedulingIgnoredDuringExecution.?nodeSelectorTerms.orValue([])" }}
{{- $isWindows := "e.key in ['kubernetes.io/os', 'beta.kubernetes.io/os'] && e.operator == 'In' && e.values == ['windows']" }}
{{- $needsWindows := printf "size(%s) > 0 && %s.all(t, t.?matchExpressions.orValue([]).exists(e, %s))" $terms $terms $isWindows }}
{{- /* CEL: a pod that is injected only if it asks. */}}
{{- $mustAsk := "object.spec.?hostNetwork.orValue(false) || object.spec.?os.?name.orValue('') == 'windows' || object.spec.?nodeSelector[?'kubernetes.io/os'].orValue('') == 'windows' || object.spec.?nodeSelector[?'beta.kubernetes.io/os'].orValue('') == 'windows'" }}
{{- /* Two releases with one cluster id take each other's entries in Consul for their own, and remove them. */}}
{{- $own := lookup "admissionregistration.k8s.io/v1" "MutatingWebhookConfiguration" "" (include "moorline.globalName" .) }}
{{- if or .Release.IsInstall (ne (dig "metadata" "annotations" "moorline.dev/cluster-id" "" $own) .Values.clusterId) }}
{{- range (lookup "admissionregistration.k8s.io/v1" "MutatingWebhookConfiguration" "" "").items }}
{{- $isAnother := and (eq (dig "metadata" "labels" "app.kubernetes.io/name" "" .) "moorline") (ne .metadata.name (include "moorline.globalName" $)) }}
{{- if and $isAnother (eq (dig "metadata" "annotations" "moorline.dev/cluster-id" "" .) $.Values.clusterId) }}
{{- fail (printf "Moorline is already installed in this cluster, with the MutatingWebhookConfiguration %s, and two releases would undo each other's entries in Consul: upgrade that one, or give this one a clusterId of its own and other namespaces in connectInject.k8sAllowNamespaces" .metadata.name) }}
{{- end }}
{{- end }}
{{- end }}
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata: {{- include "moorline.webhookMetadata" . | nindent 2 }}
webhooks:
  - name: inject.moorline.dev
    admissionReviewVersions: [v1]
    sideEffects: None
    failurePolicy: {{ $inject.failurePolicy }}
    reinvocationPolicy: IfNeeded
    timeoutSeconds: 10
    clientConfig:
      service: {name: {{ include "moorline.name" . }}, namespace: {{ quote .Release.Namespace }}, path: /mutate}
    rules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE]}
    namespaceSelector: {{- include "moorline.namespaceSelector" . | nindent 6 }}
    # The API server applies these itself, so an outage of the webhook blocks only pods that would be injected.
    matchConditions:
      - name: namespace-in-mesh
        expression: {{ include "moorline.namespaceCondition" . | quote }}
      - name: not-moorline
        expression: >-
          request.namespace != {{ quote .Release.Namespace }}
          || object.metadata.?labels[?'app.kubernetes.io/name'].orValue('') != 'moorline'
      - name: not-consul
        expression: >-
          request.namespace != {{ quote .Values.consul.namespace }} || object.metadata.?labels[?'app'].orValue('') != 'consul'
      - name: not-a-mirror-pod
        expression: "!object.metadata.?annotations[?'kubernetes.io/config.mirror'].hasValue()"
      - name: not-another-injectors
        expression: >-
          object.metadata.?annotations[?'consul.hashicorp.com/connect-inject-status'].orValue('') == ''
          || object.metadata.?labels[?'consul.hashicorp.com/connect-inject-managed-by'].orValue('') == 'moorline'
      - name: wants-moorline
        expression: >-
          object.metadata.?annotations[?'moorline.dev/depends-on'].hasValue()
          {{- if .Values.plainPods.enabled }}
          || object.metadata.?annotations[?'katalog-sync.wish.com/service-names'].hasValue()
          {{- end }}
          {{- if $inject.enabled }}
          || !(object.metadata.?annotations[?'consul.hashicorp.com/connect-inject']
          .orValue({{ ternary (printf "(%s || %s) ? 'false' : 'true'" $mustAsk $needsWindows) "'false'" $inject.default }})
          in ['0', 'f', 'F', 'false', 'False', 'FALSE'])
          {{- end }}
{{- if $inject.warnOnApply }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata: {{- include "moorline.webhookMetadata" . | nindent 2 }}
webhooks:
  - name: warn.moorline.dev
    admissionReviewVersions: [v1]
    sideEffects: None
    failurePolicy: Ignore
    timeoutSeconds: 2
    clientConfig:
      service: {name: {{ include "moorline.name" . }}, namespace: {{ quote .Release.Namespace }}, path: /warn}
    rules:
      - {apiGroups: [""], apiVersions: [v1], resources: [services, replicationcontrollers], operations: [CREATE, UPDATE]}
      - {apiGroups: [apps], apiVersions: [v1], resources: [deployments, statefulsets, daemonsets, replicasets], operations: [CREATE, UPDATE]}
      - {apiGroups: [batch], apiVersions: [v1], resources: [jobs, cronjobs], operations: [CREATE, UPDATE]}
      - {apiGroups: [argoproj.io], apiVersions: [v1alpha1], resources: [rollouts], operations: [CREATE, UPDATE]}
    namespaceSelector: {{- include "moorline.namespaceSelector" . | nindent 6 }}
    matchConditions:
      - name: namespace-in-mesh
        expression: {{ include "moorline.namespaceCondition" . | quote }}
      - name: someone-reads-the-warning
        expression: "!request.userInfo.username.startsWith('system:serviceaccount:kube-system:') && request.userInfo.username != 'system:kube-controller-manager'"
      - name: not-moorline
        expression: >-
          request.namespace != {{ quote .Release.Namespace }}
          || object.metadata.?labels[?'app.kubernetes.io/name'].orValue('') != 'moorline'
  {{- if include "moorline.servesResources" . }}
  - name: resources.moorline.dev
    admissionReviewVersions: [v1]
    sideEffects: None
    failurePolicy: Ignore
    timeoutSeconds: 2
    clientConfig:
      service: {name: {{ include "moorline.name" . }}, namespace: {{ quote .Release.Namespace }}, path: /warn}
    rules:
      - {apiGroups: [consul.hashicorp.com], apiVersions: [v1alpha1], resources: ["*"], operations: [CREATE, UPDATE]}
  {{- end }}
{{- end }}
