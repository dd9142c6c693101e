# Train on nodes that may be evicted or lost: kubectl apply -f launch/kubernetes.yaml
#
# Replace the image by one that has distckpt[s3] installed and launch/ in its working directory, and the mirror by
# your bucket. The secret train-storage holds the bucket's credentials as environment variables.
apiVersion: v1
kind: Service
metadata:
  name: train-rendezvous
spec:
  selector:
    app: train-rendezvous
  ports:
    - port: 29400
---
# Keep this pod off spot nodes, with a nodeSelector: losing it ends every training pod.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: train-rendezvous
spec:
  replicas: 1
  strategy:
    type: Recreate
  selector:
    matchLabels:
      app: train-rendezvous
  template:
    metadata:
      labels:
        app: train-rendezvous
    spec:
      containers:
        - name: rendezvous
          image: registry.example.com/train:latest
          command: [python, launch/rendezvous.py, 0.0.0.0]
          resources:
            requests:
              cpu: 500m
              memory: 1Gi
              ephemeral-storage: 1Gi
          readinessProbe:
            tcpSocket:
              port: 29400
---
# The rendezvous has no authentication: only the training pods may reach it.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: train-rendezvous
spec:
  podSelector:
    matchLabels:
      app: train-rendezvous
  ingress:
    - from:
        - podSelector:
            matchLabels:
              app: train
---
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  # With no `completions`, the Job is done once a pod has succeeded and the others have ended.
  parallelism: 4
  backoffLimit: 12
  podFailurePolicy:
    rules:
      # An eviction or a preemption is not the job's failure.
      - action: Ignore
        onPodConditions:
          - type: DisruptionTarget
            status: "True"
  template:
    metadata:
      labels:
        app: train
    spec:
      restartPolicy: Never
      # An eviction sends torchrun SIGTERM. All ranks of all pods then save the same step, within this time.
      terminationGracePeriodSeconds: 120
      containers:
        - name: train
          image: registry.example.com/train:latest
          command: [launch/elastic.sh, "train-rendezvous:29400", $(JOB_UID), "2:4", --local-addr, $(POD_IP)]
          args: [launch/train.py, --size, gpt2, --steps, "100000", --folder, /checkpoints, --mirror, "s3://bucket/train"]
          env:
            - name: TORCH_ELASTIC_SHUTDOWN_TIMEOUT
              value: "110"
            - name: JOB_UID
              valueFrom:
                fieldRef:
                  fieldPath: metadata.labels['batch.kubernetes.io/controller-uid']
            - name: POD_IP
              valueFrom:
                fieldRef:
                  fieldPath: status.podIP
          envFrom:
            - secretRef:
                name: train-storage
          # A pod that uses more than it requests is the first to be evicted from a node that runs short, and then
          # gets no time to save. These suit the example; docs/launching.md says how to size them.
          resources:
            requests:
              cpu: "16"
              memory: 64Gi
              ephemeral-storage: 32Gi
            limits:
              nvidia.com/gpu: 8
          volumeMounts:
            - name: checkpoints
              mountPath: /checkpoints
            - name: shared-memory
              mountPath: /dev/shm
      volumes:
        # Lost with the pod. Another pod has a copy of each file, and the mirror covers the loss of several.
        - name: checkpoints
          emptyDir: {}
        # For NCCL and the loader's workers.
        - name: shared-memory
          emptyDir:
            medium: Memory
