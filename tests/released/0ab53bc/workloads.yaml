# One workload for each thing that the first release stores.
apiVersion: v1
kind: Namespace
metadata: {name: kept}
---
apiVersion: v1
kind: Service
metadata: {name: api, namespace: kept}
spec:
  selector: {app: api}
  ports:
    - {name: http, port: 80, targetPort: http}
    - {name: admin, port: 9000, targetPort: 9090}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: api, namespace: kept}
spec:
  replicas: 2
  selector:
    matchLabels: {app: api}
  template:
    metadata:
      labels: {app: api}
      annotations:
        consul.hashicorp.com/connect-inject: "true"
        consul.hashicorp.com/service-tags: blue,$POD_NAME
        consul.hashicorp.com/service-meta-team: harbour
        consul.hashicorp.com/enable-metrics: "true"
        consul.hashicorp.com/enable-metrics-merging: "true"
        consul.hashicorp.com/transparent-proxy-exclude-inbound-ports: 9100:9102
        consul.hashicorp.com/transparent-proxy-exclude-outbound-cidrs: 192.0.2.0/24
    spec:
      containers:
        - name: api
          image: busybox:lab
          command: [lab-app, serve, "8080", "9090"]
          ports: [{name: http, containerPort: 8080}]
          readinessProbe:
            httpGet: {port: http}
            periodSeconds: 2
            timeoutSeconds: 5
---
apiVersion: v1
kind: Pod
metadata:
  name: web
  namespace: kept
  labels: {app: web}
  annotations:
    consul.hashicorp.com/connect-inject: "true"
    consul.hashicorp.com/connect-service: web
    consul.hashicorp.com/connect-service-upstreams: api:7000,gate-admin:7001
    moorline.dev/depends-on: api
spec:
  containers:
    - name: web
      image: busybox:lab
      command: [lab-app, serve, "8080"]
      ports: [{containerPort: 8080}]
---
apiVersion: v1
kind: Service
metadata: {name: gate, namespace: kept}
spec:
  selector: {app: gate}
  ports: [{port: 80, targetPort: 8080}]
---
apiVersion: v1
kind: Service
metadata: {name: gate-admin, namespace: kept}
spec:
  selector: {app: gate}
  ports: [{port: 80, targetPort: 9090}]
---
apiVersion: v1
kind: Pod
metadata:
  name: gate
  namespace: kept
  labels: {app: gate}
  annotations:
    consul.hashicorp.com/connect-inject: "true"
    consul.hashicorp.com/connect-service: gate,gate-admin
    consul.hashicorp.com/connect-service-port: 8080,9090
spec:
  containers:
    - name: gate
      image: busybox:lab
      command: [lab-app, serve, "8080", "9090"]
---
apiVersion: v1
kind: Service
metadata: {name: ledger, namespace: kept}
spec:
  selector: {app: ledger}
  ports: [{port: 80, targetPort: 8080}]
---
apiVersion: v1
kind: Service
metadata: {name: ledger-peers, namespace: kept}
spec:
  clusterIP: None
  selector: {app: ledger}
  ports: [{port: 80, targetPort: 8080}]
---
# Two Services select this pod, so it stays blocked.
apiVersion: v1
kind: Pod
metadata:
  name: ledger
  namespace: kept
  labels: {app: ledger}
  annotations: {consul.hashicorp.com/connect-inject: "true"}
spec:
  containers:
    - name: ledger
      image: busybox:lab
      command: [lab-app, serve, "8080"]
      ports: [{containerPort: 8080}]
---
apiVersion: v1
kind: Service
metadata:
  name: cache
  namespace: kept
  annotations: {consul.hashicorp.com/service-sync: "true"}
spec:
  selector: {app: cache}
  ports: [{port: 80, targetPort: 8080}]
---
apiVersion: v1
kind: Service
metadata:
  name: outside
  namespace: kept
  annotations: {consul.hashicorp.com/service-sync: "true"}
spec:
  externalIPs: [10.10.0.50]
  ports: [{port: 5432}]
---
# This pod is outside the mesh. It is registered by its annotation, and again through its synced Service.
apiVersion: v1
kind: Pod
metadata:
  name: cache
  namespace: kept
  labels: {app: cache}
  annotations:
    katalog-sync.wish.com/service-names: hot-cache
    katalog-sync.wish.com/service-port: "8080"
spec:
  containers:
    - name: cache
      image: busybox:lab
      command: [lab-app, serve, "8080"]
      ports: [{containerPort: 8080}]
