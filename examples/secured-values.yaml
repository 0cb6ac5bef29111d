# Chart values for a Consul with TLS and default-deny ACLs. Both Secrets are in the release's namespace.
consul:
  address: https://consul-server.consul.svc:8501
  # Servers from consul-k8s's chart have this port. Servers of your own have 8503.
  grpcPort: 8502
  tls:
    caCert: {secretName: consul-ca-cert}
    serverName: server.dc1.consul
  acls:
    enabled: true
    bootstrapToken: {secretName: consul-bootstrap-acl-token}
  serviceNamespaces:
    payments: [billing]
