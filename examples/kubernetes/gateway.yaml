# One gateway for all the jobs of a namespace. See docs/clusters.md.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: rankwatch-runs
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests:
      storage: 50Gi
---
apiVersion: v1
kind: Service
metadata:
  name: rankwatch-gateway
spec:
  selector:
    app: rankwatch-gateway
  ports:
    - port: 4318
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: rankwatch-gateway
spec:
  # Its stores have one writer, so the old pod must go before the new one starts.
  replicas: 1
  strategy:
    type: Recreate
  selector:
    matchLabels:
      app: rankwatch-gateway
  template:
    metadata:
      labels:
        app: rankwatch-gateway
    spec:
      securityContext:
        runAsUser: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
      containers:
        - name: gateway
          image: rankwatch-agent:0.1.0
          args: [agent, --http, "0.0.0.0:4318", --name, gateway]
          env:
            - name: RANKWATCH_TOKEN
              valueFrom:
                secretKeyRef: {name: rankwatch, key: token}
            - name: OTEL_EXPORTER_OTLP_ENDPOINT
              value: http://otel-collector:4318
          readinessProbe:
            httpGet: {path: /healthz, port: 4318}
          # The agent answers 503 on a full disk too, which a restart would not mend.
          livenessProbe:
            exec:
              command:
                - python
                - -c
                - |
                  import http.client, sys
                  agent = http.client.HTTPConnection("127.0.0.1:4318", timeout=8)
                  agent.request("GET", "/healthz")
                  sys.exit(b"stuck" in agent.getresponse().read())
            periodSeconds: 30
            timeoutSeconds: 10
            failureThreshold: 4
          resources:
            requests: {cpu: "1", memory: 512Mi}
          volumeMounts:
            - {name: runs, mountPath: /var/lib/rankwatch}
      volumes:
        - name: runs
          persistentVolumeClaim: {claimName: rankwatch-runs}
