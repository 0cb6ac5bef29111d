# A worker that calls the api of web-and-api.yaml every second. No Service selects it, so an annotation names it.
apiVersion: v1
kind: ServiceAccount
metadata: {name: reports, namespace: shop}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: reports, namespace: shop}
spec:
  selector:
    matchLabels: {app: reports}
  template:
    metadata:
      labels: {app: reports}
      annotations:
        consul.hashicorp.com/connect-inject: "true"
        consul.hashicorp.com/connect-service: reports
    spec:
      serviceAccountName: reports
      terminationGracePeriodSeconds: 1
      containers:
        - name: reports
          image: busybox:1.37
          command: [sh, -c, "while sleep 1; do wget -qO- http://api; done"]
