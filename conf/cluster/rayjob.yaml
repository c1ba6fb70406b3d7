# A sweep on KubeRay 1.7. Replace REGISTRY, TAG, BUCKET and MLFLOW_HOST.
# docs/clusters.md lists the three secrets and the volume claim that must exist.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: capsnet-sweep
spec:
  entrypoint: capsnet sweep mnist storage=s3://BUCKET/checkpoints
  backoffLimit: 0 # a retry would start a second sweep; continue with `capsnet sweep --resume ID`
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 300
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions:
      mode: token
      secretName: capsnet-ray-token
    enableInTreeAutoscaling: true
    autoscalerOptions:
      version: v2
      idleTimeoutSeconds: 120
    headGroupSpec:
      rayStartParams:
        num-cpus: "0" # the head runs the driver, and no trials
      template:
        spec:
          restartPolicy: Never
          securityContext:
            runAsNonRoot: true
            fsGroup: 1000 # makes the volume writable for the image's user
            fsGroupChangePolicy: OnRootMismatch
          containers:
            - name: ray-head
              image: REGISTRY/capsnet-pipeline:TAG
              env:
                - name: CAPSNET_HOME
                  value: /data/capsnet-runs
                - name: CAPSNET_DATA
                  value: /data/downloads
                - name: HF_HOME
                  value: /data/huggingface
                - name: MLFLOW_TRACKING_URI
                  value: https://MLFLOW_HOST
              envFrom:
                - secretRef:
                    name: capsnet-s3
                - secretRef:
                    name: capsnet-mlflow # only the driver connects to MLflow
              resources:
                requests: {cpu: "4", memory: 16Gi}
                limits: {cpu: "4", memory: 16Gi}
              volumeMounts:
                - name: data
                  mountPath: /data
          volumes:
            - name: data
              persistentVolumeClaim:
                claimName: capsnet-data # not defined here, so that `kubectl delete` keeps it
    workerGroupSpecs:
      - groupName: gpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 8
        rayStartParams: {}
        template:
          spec:
            restartPolicy: Never
            securityContext:
              runAsNonRoot: true
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: ray-worker
                image: REGISTRY/capsnet-pipeline:TAG
                envFrom:
                  - secretRef:
                      name: capsnet-s3
                resources:
                  requests: {cpu: "4", memory: 16Gi, nvidia.com/gpu: "1"}
                  limits: {cpu: "4", memory: 16Gi, nvidia.com/gpu: "1"}
