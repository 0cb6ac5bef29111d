# Moorline beside a consul-k8s release whose names start with "consul", in that release's namespace, "consul".
consul:
  address: https://consul-server.consul.svc:8501
  tls:
    caCert: {secretName: consul-ca-cert}
  acls:
    enabled: true
    # Pods log in through consul-k8s's auth method, and the controller has a token of its own.
    authMethod: consul-k8s-auth-method
    reviewer: false
    token: {secretName: moorline-controller-token}
connectInject:
  namespaceSelector:
    matchLabels: {moorline.dev/injector: moorline}
