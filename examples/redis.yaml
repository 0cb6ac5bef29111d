# Redis with a primary, redis-0, and two replicas. Both Services select the pods, so the headless one is marked as ignored.
apiVersion: v1
kind: Namespace
metadata: {name: cache}
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: redis, namespace: cache}
---
apiVersion: v1
kind: Service
metadata: {name: redis, namespace: cache}
spec:
  selector: {app: redis}
  ports: [{port: 6379}]
---
apiVersion: v1
kind: Service
metadata:
  name: redis-peers
  namespace: cache
  labels:
    consul.hashicorp.com/service-ignore: "true"
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app: redis}
  ports: [{port: 6379}]
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: redis
  namespace: cache
  annotations:
    # The ServiceIntentions below are the ones that this warning asks for.
    moorline.dev/accept: peer-intention
spec:
  serviceName: redis-peers
  replicas: 3
  selector:
    matchLabels: {app: redis}
  template:
    metadata:
      labels: {app: redis}
      annotations:
        consul.hashicorp.com/connect-inject: "true"
    spec:
      serviceAccountName: redis
      containers:
        - name: redis
          image: redis:8
          workingDir: /tmp
          command:
            - sh
            - -c
            - |
              [ "$HOSTNAME" = redis-0 ] || set -- --replicaof redis-0.redis-peers 6379
              exec redis-server --protected-mode no "$@"
          ports: [{containerPort: 6379}]
---
apiVersion: consul.hashicorp.com/v1alpha1
kind: ServiceIntentions
metadata: {name: redis, namespace: cache}
spec:
  destination: {name: redis}
  sources:
    - {name: redis, action: allow}
