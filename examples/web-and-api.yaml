# web calls api over mTLS. Try it:
#   kubectl -n shop exec deploy/web -c web -- wget -qO- http://api
apiVersion: v1
kind: Namespace
metadata: {name: shop}
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: api, namespace: shop}
---
apiVersion: v1
kind: Service
metadata: {name: api, namespace: shop}
spec:
  selector: {app: api}
  ports: [{port: 80, targetPort: http}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: api, namespace: shop}
spec:
  selector:
    matchLabels: {app: api}
  template:
    metadata:
      labels: {app: api}
      annotations:
        consul.hashicorp.com/connect-inject: "true"
        moorline.dev/shutdown-delay-seconds: "2"
    spec:
      serviceAccountName: api
      terminationGracePeriodSeconds: 5
      containers:
        - name: api
          image: busybox:1.37
          command: [sh, -c, "echo hello from api >/tmp/index.html && exec httpd -f -p 8080 -h /tmp"]
          ports: [{name: http, containerPort: 8080}]
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: web, namespace: shop}
---
apiVersion: v1
kind: Service
metadata: {name: web, namespace: shop}
spec:
  selector: {app: web}
  ports: [{port: 80, targetPort: http}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: web, namespace: shop}
spec:
  selector:
    matchLabels: {app: web}
  template:
    metadata:
      labels: {app: web}
      annotations:
        consul.hashicorp.com/connect-inject: "true"
        moorline.dev/shutdown-delay-seconds: "2"
    spec:
      serviceAccountName: web
      terminationGracePeriodSeconds: 5
      containers:
        - name: web
          image: busybox:1.37
          command: [sh, -c, "echo hello from web >/tmp/index.html && exec httpd -f -p 8080 -h /tmp"]
          ports: [{name: http, containerPort: 8080}]
