{{- with .Values.webhook.tls.certManager.issuerRef }}
apiVersion: cert-manager.io/v1
kind: Certificate
metadata: {{- include "moorline.metadata" (list $ "") | nindent 2 }}
spec:
  secretName: {{ include "moorline.providedSecret" $ | quote }}
  dnsNames: [{{ include "moorline.name" $ }}.{{ $.Release.Namespace }}.svc]
  issuerRef: {{- toYaml . | nindent 4 }}
{{- end }}
