# A second version of the api in web-and-api.yaml. docs/traffic-rules.md says how to send it a share of the requests.
apiVersion: apps/v1
kind: Deployment
metadata: {name: api-v2, namespace: shop}
spec:
  selector:
    matchLabels: {app: api, version: v2}
  template:
    metadata:
      labels: {app: api, version: v2}
      annotations:
        consul.hashicorp.com/connect-inject: "true"
        moorline.dev/shutdown-delay-seconds: "2"
        consul.hashicorp.com/service-meta-version: v2
    spec:
      serviceAccountName: api
      terminationGracePeriodSeconds: 7
      containers:
        - name: api
          image: busybox:1.37
          command: [sh, -c, "echo hello from the canary >/tmp/index.html && exec httpd -f -p 8080 -h /tmp"]
          ports: [{name: http, containerPort: 8080}]
