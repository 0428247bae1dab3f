image:
  # Build deploy/Dockerfile and push it to a registry of yours.
  repository: ""
  # The chart's appVersion if empty.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

driver:
  # runtime: NVIDIA's container runtime brings in the GPUs and the library. The pod is unprivileged, but that runtime
  #          cannot start it while the driver is broken.
  # cdi:     the same, where the GPU Operator runs its NRI plugin and there is no RuntimeClass. Install the chart in the
  #          operator's namespace, or add this one to its toolkit's NRI_MANAGEMENT_CDI_DEVICE_NAMESPACES.
  # host:    the library is read from the node. The pod is privileged, and starts whatever state the driver is in.
  source: runtime
  # For `runtime`. Leave it empty where NVIDIA's runtime is the default.
  runtimeClassName: nvidia
  # For `host`: a directory on the node, and the library's path in it.
  # On GKE they are /home/kubernetes/bin/nvidia and lib64/libnvidia-ml.so.1.
  hostPath: /run/nvidia/driver
  library: usr/lib/x86_64-linux-gnu/libnvidia-ml.so.1
  # gpulore keeps the driver open, which blocks the GPU Operator's driver upgrades and MIG changes. With this, the
  # operator takes the pod off a node for those: `client` from its release 26.7, `dcgm-exporter` before that.
  # It selects the nodes on which nvidia.com/gpu.deploy.<value> is "true".
  yieldToOperator: ""

store:
  # On each node. It outlives the pod and the release.
  hostPath: /var/lib/gpulore-daemonset
  retention: 30d
  maxSize: 2GiB
  # A small image with chown, which hands the new directory to gpulore's user.
  initImage: busybox:1.37

interval: 1s

processes:
  # Needs the node's PID namespace. Off is --no-processes.
  enabled: true
  # Pod names are read from the names of the directories in here. Empty gives pod UIDs alone, and mounts nothing.
  podLogDir: /var/log/pods

allocations:
  # Asks the kubelet which GPUs each pod was given, so that one which is allocated and never used shows.
  # The kubelet lets only root in, so the pod then runs as user 0, with this directory mounted from the node. It needs
  # no capability, no privileged mode and no RBAC. It has no effect without `processes.enabled`.
  enabled: false
  # It is pod-resources in the kubelet's --root-dir, which k0s and MicroK8s move.
  podResourcesDir: /var/lib/kubelet/pod-resources

# XIDs from the kernel log as well as from NVML. The pod then runs privileged, as root.
kernelLog: false

health:
  # Makes a pod ready only while `gpulore health` calls its node fit, so that `kubectl get pods` and alerts on
  # readiness show sick nodes. The pod stays in its Service, but an unfit node then holds up a rolling update.
  readiness: false
  # 0 for any number.
  expectGpus: 0
  # Unfit with any active hardware warning too.
  strict: false

auth:
  # A Secret with the key `token`. If empty, the chart makes one with a random token, and keeps it through upgrades.
  existingSecret: ""
  # Host names that clients use, besides the Service's and IP addresses.
  allowedHosts: []

otlp:
  # The base URL of a Collector, or else the full URL of a backend's metrics receiver.
  endpoint: ""
  metricsEndpoint: ""
  protocol: http/protobuf
  # A Secret whose key `headers` holds OTEL_EXPORTER_OTLP_HEADERS.
  headersSecret: ""

notify:
  # A Secret whose key `targets` holds the lines of --notify-file. A change to it needs no restart.
  secret: ""
  severity: warning
  # The page's address as people reach it, for the link in each message. $(GPULORE_HOST_NAME) is the node's name.
  publicUrl: ""

serviceMonitor:
  enabled: false
  interval: 15s
  labels: {}
  # Also scrapes /metrics/dcgm, for dashboards and alerts that were made for dcgm-exporter.
  dcgm:
    enabled: false
    # As in dcgm-exporter's chart. With false, a GPU's pod is stored as `exported_pod`.
    honorLabels: false
    # The label `job`, where queries select by it. The Service's name if empty.
    job: ""

networkPolicy:
  enabled: false
  # The peers that may ask. Empty allows the pods of the release's namespace.
  from: []

# More GPULORE_* and OTEL_* variables, as in a container's `env`.
extraEnv: []

nodeSelector:
  kubernetes.io/os: linux
# Nodes that the GPU Operator, Node Feature Discovery or GKE has labelled. Set it to null for every node.
affinity:
  nodeAffinity:
    requiredDuringSchedulingIgnoredDuringExecution:
      nodeSelectorTerms:
        - matchExpressions: [{key: nvidia.com/gpu.present, operator: In, values: ["true"]}]
        - matchExpressions: [{key: feature.node.kubernetes.io/pci-10de.present, operator: In, values: ["true"]}]
        - matchExpressions: [{key: cloud.google.com/gke-accelerator, operator: Exists}]
# A node that is tainted for a sick GPU is the one whose history is wanted.
tolerations:
  - operator: Exists
priorityClassName: ""
podAnnotations: {}
podLabels: {}
resources:
  requests: {cpu: 20m, memory: 64Mi}
  limits: {memory: 512Mi}
