# A mistake on purpose: two Services select these pods, so they stay in Init and say how to mend that.
apiVersion: v1
kind: Namespace
metadata: {name: books}
---
apiVersion: v1
kind: Service
metadata: {name: ledger, namespace: books}
spec:
  selector: {app: ledger}
  ports: [{port: 80, targetPort: http}]
---
apiVersion: v1
kind: Service
metadata: {name: ledger-peers, namespace: books}
spec:
  clusterIP: None
  selector: {app: ledger}
  ports: [{port: 8080}]
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: ledger, namespace: books}
spec:
  serviceName: ledger-peers
  selector:
    matchLabels: {app: ledger}
  template:
    metadata:
      labels: {app: ledger}
      annotations:
        consul.hashicorp.com/connect-inject: "true"
        moorline.dev/shutdown-delay-seconds: "2"
    spec:
      terminationGracePeriodSeconds: 5
      containers:
        - name: ledger
          image: busybox:1.37
          command: [httpd, -f, -p, "8080", -h, /tmp]
          ports: [{name: http, containerPort: 8080}]
