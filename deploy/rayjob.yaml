# One training job on Kubernetes, with KubeRay 1.7. It creates a cluster whose workers scale from zero, and
# deletes it afterwards. Follow docs/clusters.md, replace the placeholders in capitals, then run:
#   kubectl apply --filename deploy/rayjob.yaml
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: boxscore-train
spec:
  entrypoint: python jobs/train_all.py s3://IMAGES/labelled --out s3://RESULTS/runs/first
  backoffLimit: 2  # a retry resumes from the checkpoints in --out
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions: {mode: token}
    enableInTreeAutoscaling: true
    autoscalerOptions: {idleTimeoutSeconds: 300}
    headGroupSpec:
      rayStartParams: {num-cpus: "0"}  # prevents Ray from scheduling tasks on the head
      template:
        spec:
          serviceAccountName: boxscore-head
          containers:
            - name: ray-head
              image: &image REGISTRY/boxscore
              resources:
                limits: {cpu: 4, memory: 16Gi}
              volumeMounts:
                - name: node-types
                  mountPath: /home/ray/ray_bootstrap_config.yaml
                  subPath: ray_bootstrap_config.yaml
          volumes:
            - name: node-types
              configMap: {name: boxscore-node-types}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 4
        template:
          spec:
            serviceAccountName: boxscore-worker
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: ray-worker
                image: *image
                resources:
                  limits: {cpu: 7, memory: 26Gi, nvidia.com/gpu: 1}
      - groupName: cpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 8
        template:
          spec:
            serviceAccountName: boxscore-worker
            containers:
              - name: ray-worker
                image: *image
                resources:
                  limits: {cpu: 15, memory: 26Gi}
---
# boxscore plans a job from these node types before any worker runs. Keep them equal to the groups above.
apiVersion: v1
kind: ConfigMap
metadata:
  name: boxscore-node-types
data:
  ray_bootstrap_config.yaml: |
    max_workers: 12
    head_node_type: head
    available_node_types:
      head: {resources: {CPU: 0}}
      gpu: {max_workers: 4, resources: {CPU: 7, GPU: 1}}
      cpu: {max_workers: 8, resources: {CPU: 15}}
---
# Bind both accounts to a cloud role that reads IMAGES and writes RESULTS. KubeRay also lets the head's
# account scale the cluster.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: boxscore-head
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: boxscore-worker
