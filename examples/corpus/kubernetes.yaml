# `outlast corpus build` on a Ray cluster of its own. Set the image in both places, and see
# docs/corpus.md for the ConfigMap `corpus` and the Secrets `corpus` and `s3`.
apiVersion: batch/v1
kind: Job
metadata: {name: corpus}
spec:
  backoffLimit: 10 # each new pod goes on from where the last one stopped
  podFailurePolicy:
    rules: [{action: FailJob, onExitCodes: {operator: In, values: [2]}}] # bad input
  template:
    metadata: {labels: {app: corpus, role: head}}
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      securityContext: {runAsNonRoot: true, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: outlast
          image: registry.example.com/team/outlast-train:0.1.0
          command:
            - sh
            - -c
            - >-
              python -m ray.scripts.scripts start --head --port=6379 --num-cpus=0
              --node-ip-address=$POD_IP --object-store-memory=80000000
              --include-dashboard=false --disable-usage-stats &&
              exec python -m outlast corpus build /corpus/corpus.yaml --ray $POD_IP:6379
          env:
            - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
            - {name: RAY_AUTH_MODE, value: token}
            - {name: HOME, value: /tmp}
            - {name: USER, value: outlast}
          envFrom: [{secretRef: {name: corpus}}, {secretRef: {name: s3}}]
          resources: {requests: {cpu: "8", memory: 16Gi}} # it trains the tokenizer
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          volumeMounts:
            - {name: corpus, mountPath: /corpus}
            - {name: tmp, mountPath: /tmp}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - {name: corpus, configMap: {name: corpus}}
        - {name: tmp, emptyDir: {}}
        - {name: shm, emptyDir: {medium: Memory}}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: corpus-workers}
spec:
  replicas: 4
  selector: {matchLabels: {app: corpus, role: worker}}
  template:
    metadata: {labels: {app: corpus, role: worker}}
    spec:
      automountServiceAccountToken: false
      securityContext: {runAsNonRoot: true, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: outlast
          image: registry.example.com/team/outlast-train:0.1.0
          command:
            - sh
            - -c
            - >-
              until getent hosts corpus-head; do sleep 2; done;
              exec python -m ray.scripts.scripts start --address=corpus-head:6379 --block
              --node-ip-address=$POD_IP --num-cpus=$CORES --object-store-memory=80000000
          env:
            - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
            - {name: CORES, valueFrom: {resourceFieldRef: {resource: requests.cpu}}}
            - {name: RAY_AUTH_MODE, value: token}
            - {name: HOME, value: /tmp}
            - {name: USER, value: outlast}
          envFrom: [{secretRef: {name: corpus}}, {secretRef: {name: s3}}]
          resources: {requests: {cpu: "8", memory: 16Gi}}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - {name: tmp, emptyDir: {}}
        - {name: shm, emptyDir: {medium: Memory}}
---
apiVersion: v1
kind: Service
metadata: {name: corpus-head}
spec:
  clusterIP: None
  selector: {app: corpus, role: head}
---
# Whoever reaches Ray with its token can run any code.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: corpus}
spec:
  podSelector: {matchLabels: {app: corpus}}
  ingress: [{from: [{podSelector: {matchLabels: {app: corpus}}}]}]
