# The values with which the first release was installed.
clusterId: first
consul:
  address: http://consul.default.svc:8500
syncCatalog:
  enabled: true
  default: false
connectInject:
  initContainer:
    resources: {requests: {cpu: 1m}}
  sidecarProxy:
    resources: {requests: {cpu: 1m}}
