# Chart values for a Consul with TLS and default-deny ACLs. Both Secrets are in the release's namespace.
consul:
  address: https://consul-server.consul.svc:8501
  tls:
    caCert: {secretName: consul-ca-cert}
    serverName: server.dc1.consul
  acls:
    enabled: true
    bootstrapToken: {secretName: consul-bootstrap-acl-token}
  serviceNamespaces:
    payments: [billing]
