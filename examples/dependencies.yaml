# front needs orders, which needs stock, which is slow to start. Each exits if what it needs is down.
#   moorline graph examples/dependencies.yaml
apiVersion: v1
kind: Namespace
metadata: {name: chain}
---
apiVersion: v1
kind: Service
metadata: {name: front, namespace: chain}
spec:
  selector: {app: front}
  ports: [{port: 80, targetPort: 8080}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: front, namespace: chain}
spec:
  selector:
    matchLabels: {app: front}
  template:
    metadata:
      labels: {app: front}
      annotations:
        consul.hashicorp.com/connect-inject: "true"
        moorline.dev/depends-on: orders
    spec:
      terminationGracePeriodSeconds: 2
      containers:
        - name: front
          image: busybox:1.37
          command: [sh, -c, "wget -qP /tmp http://orders/ && exec httpd -f -p 8080 -h /tmp"]
          ports: [{containerPort: 8080}]
          readinessProbe: {tcpSocket: {port: 8080}, periodSeconds: 1}
---
apiVersion: v1
kind: Service
metadata: {name: orders, namespace: chain}
spec:
  selector: {app: orders}
  ports: [{port: 80, targetPort: 8080}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: orders, namespace: chain}
spec:
  selector:
    matchLabels: {app: orders}
  template:
    metadata:
      labels: {app: orders}
      annotations:
        consul.hashicorp.com/connect-inject: "true"
        moorline.dev/depends-on: stock
    spec:
      terminationGracePeriodSeconds: 2
      containers:
        - name: orders
          image: busybox:1.37
          command: [sh, -c, "wget -qP /tmp http://stock/ && exec httpd -f -p 8080 -h /tmp"]
          ports: [{containerPort: 8080}]
          readinessProbe: {tcpSocket: {port: 8080}, periodSeconds: 1}
---
apiVersion: v1
kind: Service
metadata: {name: stock, namespace: chain}
spec:
  selector: {app: stock}
  ports: [{port: 80, targetPort: 8080}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: stock, namespace: chain}
spec:
  selector:
    matchLabels: {app: stock}
  template:
    metadata:
      labels: {app: stock}
      annotations:
        consul.hashicorp.com/connect-inject: "true"
    spec:
      terminationGracePeriodSeconds: 2
      containers:
        - name: stock
          image: busybox:1.37
          command: [sh, -c, "sleep 5 && echo full >/tmp/index.html && exec httpd -f -p 8080 -h /tmp"]
          ports: [{containerPort: 8080}]
          readinessProbe: {tcpSocket: {port: 8080}, periodSeconds: 1}
