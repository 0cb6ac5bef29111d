# One resource of each kind, with every field that Consul 1.16 has. They are in the order in which Consul takes them.
apiVersion: consul.hashicorp.com/v1alpha1
kind: Mesh
metadata: {name: mesh}
spec:
  allowEnablingPermissiveMutualTLS: true
  transparentProxy: {meshDestinationsOnly: true}
  tls:
    incoming: {tlsMinVersion: TLSv1_2, tlsMaxVersion: TLSv1_2, cipherSuites: [TLS_ECDHE_ECDSA_WITH_AES_128_GCM_SHA256]}
    outgoing: {tlsMinVersion: TLSv1_3}
  http: {sanitizeXForwardedClientCert: true}
  peering: {peerThroughMeshGateways: true}
---
apiVersion: consul.hashicorp.com/v1alpha1
kind: ProxyDefaults
metadata: {name: global}
spec:
  config: {protocol: http, local_connect_timeout_ms: 1000, envoy_stats_tags: [a=b], Nested: {List: [1, 2.5], Off: false, Empty: ""}}
  mutualTLSMode: strict
  transparentProxy: {dialedDirectly: true}
  meshGateway: {mode: local}
  expose: {checks: true, paths: [{path: /metrics, protocol: http, localPathPort: 80, listenerPort: 21500}]}
  accessLogs: {enabled: true, disableListenerLogs: true, type: file, path: /tmp/log, textFormat: "%START_TIME%"}
---
apiVersion: consul.hashicorp.com/v1alpha1
kind: JWTProvider
metadata: {name: login}
spec:
  issuer: https://login.example
  audiences: [shop]
  jsonWebKeySet:
    remote:
      uri: https://login.example/keys
      requestTimeoutMs: 500
      cacheDuration: 5m
      fetchAsynchronously: true
      retryPolicy: {numRetries: 2, retryPolicyBackOff: {baseInterval: 1000000000, maxInterval: 1m30s}}
      jwksCluster: {discoveryType: STRICT_DNS, connectTimeout: 1.5s, tlsCertificates: {trustedCA: {filename: /ca.pem}}}
  locations: [{header: {name: Authorization, valuePrefix: Bearer, forward: true}}, {queryParam: {name: token}}, {cookie: {name: token}}]
  forwarding: {headerName: x-claims, padForwardPayloadHeader: true}
  cacheConfig: {size: 10}
---
apiVersion: consul.hashicorp.com/v1alpha1
kind: JWTProvider
metadata: {name: inline-ca}
spec:
  clockSkewSeconds: 5
  jsonWebKeySet:
    remote: {uri: "https://login.example/keys", jwksCluster: {tlsCertificates: {trustedCA: {inlineBytes: Y2VydGlmaWNhdGU=}}}}
---
apiVersion: consul.hashicorp.com/v1alpha1
kind: ServiceDefaults
metadata: {name: api}
spec:
  protocol: http
  mutualTLSMode: permissive
  meshGateway: {}
  maxInboundConnections: 100
  localConnectTimeoutMs: 100
  localRequestTimeoutMs: 2000
  balanceInboundConnections: exact_balance
  envoyExtensions:
    - {name: builtin/lua, required: true, arguments: {ProxyType: connect-proxy, Listener: inbound, Script: "function envoy_on_request(r) end"}}
  upstreamConfig:
    defaults:
      connectTimeoutMs: 500
      limits: {maxConnections: 0, maxPendingRequests: 5, maxConcurrentRequests: 6}
      passiveHealthCheck: {interval: 10s, maxFailures: 3, enforcingConsecutive5xx: 0, maxEjectionPercent: 50}
    overrides:
      - {name: db, namespace: default, protocol: TCP, meshGateway: {mode: remote}, balanceOutboundConnections: exact_balance}
---
apiVersion: consul.hashicorp.com/v1alpha1
kind: ServiceDefaults
metadata: {name: outside}
spec:
  protocol: tcp
  destination: {addresses: [example.com, 192.0.2.1], port: 443}
---
apiVersion: consul.hashicorp.com/v1alpha1
kind: ServiceResolver
metadata: {name: api}
spec:
  defaultSubset: v1
  subsets: {v1: {filter: Service.Meta.version == 1, onlyPassing: true}, all: {}}
  failover: {v1: {targets: [{serviceSubset: all}, {datacenter: west}]}, "*": {datacenters: [west]}}
  connectTimeout: 15s
  requestTimeout: 1m
  loadBalancer:
    policy: ring_hash
    ringHashConfig: {minimumRingSize: 1024, maximumRingSize: 2048}
    hashPolicies:
      - {field: cookie, fieldValue: session, cookieConfig: {ttl: 1h, path: /}, terminal: true}
      - {sourceIP: true}
---
apiVersion: consul.hashicorp.com/v1alpha1
kind: ServiceSplitter
metadata: {name: api}
spec:
  splits:
    - {weight: 33.333, serviceSubset: v1, requestHeaders: {set: {X-Version: "1"}}}
    - {weight: 66.667, serviceSubset: all, responseHeaders: {remove: [server]}}
    - {weight: 0, service: next}
---
apiVersion: consul.hashicorp.com/v1alpha1
kind: ServiceRouter
metadata: {name: api}
spec:
  routes:
    - match:
        http:
          pathPrefix: /admin
          methods: [get, POST]
          header: [{name: x-debug, exact: "0", invert: true}, {name: x-user, present: true}]
          queryParam: [{name: page, regex: "[0-9]+"}]
      destination:
        service: admin
        prefixRewrite: /
        requestTimeout: 500ms
        idleTimeout: 0s
        numRetries: 2
        retryOnConnectFailure: true
        retryOn: [reset]
        retryOnStatusCodes: [503]
        requestHeaders: {add: {X-Empty: ""}}
    - destination: {serviceSubset: v1}
---
apiVersion: consul.hashicorp.com/v1alpha1
kind: ServiceIntentions
metadata: {name: to-api}
spec:
  destination: {name: api}
  jwt: {providers: [{name: login}]}
  sources:
    - {name: "*", action: deny, description: All others}
    - {name: web, peer: partner, action: allow}
    - name: web
      permissions:
        - action: allow
          http: {pathExact: /orders, methods: [GET], header: [{name: x-tenant, suffix: .example}]}
          jwt: {providers: [{name: login, verifyClaims: [{path: [user, role], value: clerk}]}]}
---
apiVersion: consul.hashicorp.com/v1alpha1
kind: IngressGateway
metadata: {name: front}
spec:
  tls: {enabled: true, tlsMinVersion: TLSv1_2}
  defaults: {maxConnections: 10, passiveHealthCheck: {interval: 5s, baseEjectionTime: 1m}}
  listeners:
    - {port: 5432, tls: {enabled: false}, services: [{name: outside}]}
    - port: 8080
      protocol: http
      services: [{name: api, hosts: [api.example], maxPendingRequests: 3, requestHeaders: {set: {x-gateway: front}}}]
---
apiVersion: consul.hashicorp.com/v1alpha1
kind: TerminatingGateway
metadata: {name: exit}
spec:
  deployment: {gatewayName: way-out}
  services: [{name: outside, caFile: /ca.pem, certFile: /cert.pem, keyFile: /key.pem, sni: example.com}]
---
apiVersion: consul.hashicorp.com/v1alpha1
kind: ExportedServices
metadata: {name: default}
spec:
  services: [{name: admin, consumers: [{peer: partner}]}]
