# A Job needs no Service: connect-service names it. It calls api of web-and-api.yaml, and completes.
apiVersion: batch/v1
kind: Job
metadata: {name: report, namespace: shop}
spec:
  template:
    metadata:
      annotations:
        consul.hashicorp.com/connect-inject: "true"
        consul.hashicorp.com/connect-service: report
        consul.hashicorp.com/connect-service-upstreams: api:9000
    spec:
      restartPolicy: Never
      containers:
        - name: report
          image: busybox:1.37
          command: [sh, -c, "wget -qO- http://$API_CONNECT_SERVICE_HOST:$API_CONNECT_SERVICE_PORT"]
