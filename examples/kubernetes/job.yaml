# A job of two pods, each with the agent as a sidecar container (Kubernetes 1.29 or later).
# It needs gateway.yaml. See docs/clusters.md.
apiVersion: v1
kind: Service
metadata:
  name: gpt
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    batch.kubernetes.io/job-name: gpt
---
apiVersion: batch/v1
kind: Job
metadata:
  name: gpt
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  backoffLimit: 0
  template:
    spec:
      subdomain: gpt
      restartPolicy: Never
      # To tell a hang from a death, the agent needs the ranks' processes, their user and their /dev/shm.
      shareProcessNamespace: true
      securityContext:
        runAsUser: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
      # Time for the last verdicts and for forwarding.
      terminationGracePeriodSeconds: 70
      initContainers:
        - name: rankwatch
          # Makes it a sidecar: it starts before the trainer, and is stopped after it.
          restartPolicy: Always
          image: rankwatch-agent:0.1.0
          args: [agent, --http, "127.0.0.1:4318"]
          env:
            - name: RANKWATCH_GATEWAY
              value: rankwatch-gateway:4318
            - name: RANKWATCH_TOKEN
              valueFrom:
                secretKeyRef: {name: rankwatch, key: token}
            - name: OTEL_EXPORTER_OTLP_ENDPOINT
              value: http://otel-collector:4318
            - name: K8S_POD_NAME
              valueFrom:
                fieldRef: {fieldPath: metadata.name}
            - name: K8S_NODE_NAME
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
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
            requests: {cpu: 200m, memory: 256Mi}
          # To have checkpoints verified, also mount their volume here, at the trainer's path.
          volumeMounts:
            - {name: runs, mountPath: /var/lib/rankwatch}
            - {name: shm, mountPath: /dev/shm}
      containers:
        - name: trainer
          # Your own image, with rankwatch installed.
          image: trainer:latest
          command: [torchrun]
          args:
            - --nnodes=2
            - --node-rank=$(NODE_RANK)
            - --nproc-per-node=8
            - --master-addr=gpt-0.gpt
            - train.py
          env:
            - name: NODE_RANK
              valueFrom:
                fieldRef: {fieldPath: "metadata.annotations['batch.kubernetes.io/job-completion-index']"}
            - name: RANKWATCH
              value: "1"
            # So that `rankwatch fleet` names the node, and not the pod.
            - name: K8S_NODE_NAME
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
            - name: RANKWATCH_AGENT
              value: 127.0.0.1:4318
            - name: RANKWATCH_TOKEN
              valueFrom:
                secretKeyRef: {name: rankwatch, key: token}
          resources:
            limits: {nvidia.com/gpu: "8"}
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: runs
          persistentVolumeClaim: {claimName: rankwatch-runs}
        - name: shm
          emptyDir: {medium: Memory}
