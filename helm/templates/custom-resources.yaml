{{- /* The definitions are the controller's to install, so that no uninstall or rollback deletes them. */}}
{{- if include "moorline.servesResources" . }}
{{- $name := include "moorline.name" . }}
{{- $global := printf "%s-resources" (include "moorline.globalName" .) }}
{{- $plurals := list "exportedservices" "ingressgateways" "jwtproviders" "meshes" "proxydefaults" "servicedefaults" "serviceintentions" "serviceresolvers" "servicerouters" "servicesplitters" "terminatinggateways" }}
{{- range (lookup "rbac.authorization.k8s.io/v1" "ClusterRole" "" "").items }}
{{- if and (eq (dig "metadata" "labels" "moorline.dev/serves" "" .) "custom-resources") (ne .metadata.name $global) }}
{{- fail (printf "another release of Moorline serves the custom resources, with the ClusterRole %s: set customResources.enabled in only one" .metadata.name) }}
{{- end }}
{{- end }}
# The controller lists the entries that it owns here. The list goes with the release, so a later one deletes nothing for it.
apiVersion: v1
kind: ConfigMap
metadata: {{- include "moorline.metadata" (list . "-config-entries") | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{- include "moorline.metadata" (list . "-resources") | nindent 2 }}
rules:
  - {apiGroups: [""], resources: [configmaps], resourceNames: [{{ $name }}-config-entries], verbs: [get, update]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {{- include "moorline.metadata" (list . "-resources") | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}-resources}
subjects: [{kind: ServiceAccount, name: {{ $name }}, namespace: {{ quote .Release.Namespace }}}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {{- include "moorline.globalMetadata" (list . "-resources") | nindent 2 }}
    moorline.dev/serves: custom-resources
rules:
  - apiGroups: [consul.hashicorp.com]
    resources: {{ toJson $plurals }}
    verbs: [list, watch, patch]
  - apiGroups: [consul.hashicorp.com]
    resources:
      {{- range $plurals }}
      - {{ . }}/status
      {{- end }}
    verbs: [patch]
  - apiGroups: [apiextensions.k8s.io]
    resources: [customresourcedefinitions]
    resourceNames:
      {{- range $plurals }}
      - {{ . }}.consul.hashicorp.com
      {{- end }}
    verbs: [get, list, watch, create, patch]
  # These two show whether consul-k8s's controller runs, and where.
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [consul-controller-lock], verbs: [list, watch]}
  - {apiGroups: [admissionregistration.k8s.io], resources: [mutatingwebhookconfigurations], verbs: [list]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {{- include "moorline.globalMetadata" (list . "-resources") | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $global }}}
subjects: [{kind: ServiceAccount, name: {{ $name }}, namespace: {{ quote .Release.Namespace }}}]
{{- end }}
