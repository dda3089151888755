# A training job on Kubernetes, with a Ray cluster of its own: `kubectl apply -f rayjob.yaml`.
# It needs KubeRay 1.5.1 or later. Ray's autoscaler can read it, but it has not been launched.
# See docs/cluster.md.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: wdsray-train
spec:
  entrypoint: >-
    python /opt/wdsray/jobs/train.py --shards s3://lab/small/ --group json.experiment
    --workers 8 --gpu --reader-label role=reader --storage s3://lab/runs
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 600
  rayClusterSpec:
    rayVersion: "2.61.0"
    enableInTreeAutoscaling: true
    autoscalerOptions: {version: v2, idleTimeoutSeconds: 600}

    headGroupSpec:
      labels: {role: head}
      rayStartParams: {num-cpus: "0"}
      template:
        spec:
          serviceAccountName: wdsray # Give it access to your buckets.
          containers:
            - name: head
              image: &image registry.example.com/wdsray:0.1.0 # Built from jobs/Dockerfile.
              resources:
                limits: {cpu: "4", memory: 16Gi}

    workerGroupSpecs:
      # The second label keeps reading away, which would otherwise launch these pods for their CPUs.
      - groupName: trainer
        labels: {role: trainer, wdsray/reads: never}
        minReplicas: 0
        maxReplicas: 4
        rayStartParams: {}
        template:
          spec:
            serviceAccountName: wdsray
            containers:
              - name: trainer
                image: *image
                resources:
                  limits: {cpu: "44", memory: 160Gi, nvidia.com/gpu: "4"}

      # These may run on spot nodes, since a lost reader changes no batch.
      - groupName: reader
        labels: {role: reader}
        minReplicas: 0
        maxReplicas: 20
        rayStartParams: {}
        template:
          spec:
            serviceAccountName: wdsray
            containers:
              - name: reader
                image: *image
                resources:
                  limits: {cpu: "30", memory: 56Gi}
                # The cache would size itself by the node's disk, and get the pod evicted.
                env:
                  - {name: WDSRAY_CACHE_DIR, value: /cache}
                  - {name: WDSRAY_CACHE_BYTES, value: "100000000000"}
                volumeMounts:
                  - {name: cache, mountPath: /cache}
            volumes:
              - name: cache
                emptyDir: {sizeLimit: 120Gi}
