apiVersion: v2
name: moorline
description: Puts Kubernetes pods into HashiCorp Consul, with a small mTLS sidecar
type: application
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.30.0-0"
keywords: [consul, service-mesh, admission-webhook]
