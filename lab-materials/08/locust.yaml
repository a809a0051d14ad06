# Written by `make generate`.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: shrinklab-locust
  labels:
    app.kubernetes.io/managed-by: shrinklab
spec:
  podSelector:
    matchLabels:
      app: shrinklab-locust
  ingress:
  - from:
    - podSelector: {}
---
apiVersion: v1
kind: Service
metadata:
  name: shrinklab-locust
  labels:
    app.kubernetes.io/managed-by: shrinklab
spec:
  selector:
    app: shrinklab-locust
    role: master
  ports:
  - name: web
    port: 8089
  - name: workers
    port: 5557
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: shrinklab-locust-master
  labels:
    app.kubernetes.io/managed-by: shrinklab
spec:
  replicas: 1
  selector:
    matchLabels:
      app: shrinklab-locust
      role: master
  template:
    metadata:
      labels:
        app: shrinklab-locust
        role: master
        app.kubernetes.io/managed-by: shrinklab
      annotations:
        prometheus.io/scrape: 'true'
        prometheus.io/port: '8089'
    spec:
      containers:
      - name: locust
        image: docker.io/locustio/locust:2.49.0
        args:
        - -f
        - /lab/locustfile.py
        - --master
        volumeMounts:
        - name: lab
          mountPath: /lab
        resources:
          requests:
            cpu: 500m
            memory: 256Mi
          limits:
            memory: 1Gi
      volumes:
      - name: lab
        configMap:
          name: shrinklab-locust
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: shrinklab-locust-worker
  labels:
    app.kubernetes.io/managed-by: shrinklab
spec:
  replicas: 2
  selector:
    matchLabels:
      app: shrinklab-locust
      role: worker
  template:
    metadata:
      labels:
        app: shrinklab-locust
        role: worker
        app.kubernetes.io/managed-by: shrinklab
      annotations:
        prometheus.io/scrape: 'false'
        prometheus.io/port: '8089'
    spec:
      containers:
      - name: locust
        image: docker.io/locustio/locust:2.49.0
        args:
        - -f
        - /lab/locustfile.py
        - --worker
        - --master-host=shrinklab-locust
        volumeMounts:
        - name: lab
          mountPath: /lab
        resources:
          requests:
            cpu: 500m
            memory: 256Mi
          limits:
            memory: 1Gi
      volumes:
      - name: lab
        configMap:
          name: shrinklab-locust
