{{- $fromHost := eq .Values.driver.source "host" }}
{{- $privileged := or $fromHost .Values.kernelLog }}
{{- $kubeletDir := and .Values.processes.enabled (.Values.allocations).enabled .Values.allocations.podResourcesDir }}
{{- $user := or .Values.kernelLog $kubeletDir | empty | ternary 65532 0 }}
{{- $podLogDir := and .Values.processes.enabled .Values.processes.podLogDir }}
{{- $notifySecret := (.Values.notify | default dict).secret }}
{{- $values := deepCopy .Values }}
{{- if eq .Values.driver.source "cdi" }}
{{- $devices := dict "nvidia.cdi.k8s.io/container.gpulore" "management.nvidia.com/gpu=all" }}
{{- $_ := merge (.Values.podAnnotations | default dict | deepCopy) $devices | set $values "podAnnotations" }}
{{- end }}
{{- with .Values.driver.yieldToOperator }}
{{- $selector := dict (printf "nvidia.com/gpu.deploy.%s" .) "true" }}
{{- $_ := merge $selector ($.Values.nodeSelector | default dict) | set $values "nodeSelector" }}
{{- end }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "gpulore.metadata" . | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "gpulore.selector" . | nindent 6 }}
  # No surge: one process at a time owns a node's store.
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      maxUnavailable: 25%
  template:
    metadata:
      labels:
        {{- include "gpulore.selector" . | nindent 8 }}
        {{- with .Values.podLabels }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      {{- with $values.podAnnotations }}
      annotations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      automountServiceAccountToken: false
      # A Service named gpulore would otherwise set GPULORE_PORT and the like, which gpulore reads as settings.
      enableServiceLinks: false
      hostPID: {{ .Values.processes.enabled }}
      {{- if and (eq .Values.driver.source "runtime") .Values.driver.runtimeClassName }}
      runtimeClassName: {{ .Values.driver.runtimeClassName | quote }}
      {{- end }}
      {{- range $key := list "imagePullSecrets" "nodeSelector" "affinity" "tolerations" "priorityClassName" }}
      {{- with get $values $key }}
      {{- dict $key . | toYaml | nindent 6 }}
      {{- end }}
      {{- end }}
      securityContext:
        fsGroup: 65532
        {{- if $podLogDir }}
        # The kubelet lets only root's group list the pods' directories.
        supplementalGroups: [0]
        {{- end }}
        seccompProfile:
          type: RuntimeDefault
      initContainers:
        - name: own-the-store
          image: {{ .Values.store.initImage | quote }}
          command: [chown, -R, "{{ $user }}:65532", /var/lib/gpulore]
          securityContext:
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
              add: [CHOWN, DAC_OVERRIDE]
          resources:
            {{- toYaml .Values.resources | nindent 12 }}
          volumeMounts:
            - {name: store, mountPath: /var/lib/gpulore}
      containers:
        - name: gpulore
          image: "{{ required "set image.repository to where you pushed the image of deploy/Dockerfile" .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}"
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args: [serve]
          env:
            - name: GPULORE_HOST_NAME
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
            - {name: GPULORE_DATA_DIR, value: /var/lib/gpulore}
            - {name: GPULORE_LISTEN, value: "0.0.0.0:4780"}
            - {name: GPULORE_TOKEN_FILE, value: /etc/gpulore/token}
            - {name: GPULORE_ALLOWED_HOSTS, value: {{ include "gpulore.allowedHosts" . | quote }}}
            - {name: GPULORE_INTERVAL, value: {{ .Values.interval | quote }}}
            - {name: GPULORE_RETENTION, value: {{ .Values.store.retention | quote }}}
            - {name: GPULORE_MAX_SIZE, value: {{ .Values.store.maxSize | quote }}}
            {{- if not .Values.processes.enabled }}
            - {name: GPULORE_NO_PROCESSES, value: "true"}
            {{- end }}
            {{- if $kubeletDir }}
            - {name: GPULORE_POD_RESOURCES_SOCKET, value: /var/lib/kubelet/pod-resources/kubelet.sock}
            {{- end }}
            {{- if $fromHost }}
            - {name: NVIDIA_VISIBLE_DEVICES, value: void}
            - {name: GPULORE_NVML_LIB, value: {{ printf "/driver/%s" .Values.driver.library | quote }}}
            {{- else }}
            # Every GPU, without taking one from the scheduler.
            - {name: NVIDIA_VISIBLE_DEVICES, value: all}
            - {name: NVIDIA_DRIVER_CAPABILITIES, value: utility}
            {{- end }}
            {{- with .Values.otlp }}
            {{- with .endpoint }}
            - {name: OTEL_EXPORTER_OTLP_ENDPOINT, value: {{ quote . }}}
            {{- end }}
            {{- with .metricsEndpoint }}
            - {name: OTEL_EXPORTER_OTLP_METRICS_ENDPOINT, value: {{ quote . }}}
            {{- end }}
            {{- if or .endpoint .metricsEndpoint }}
            - {name: OTEL_EXPORTER_OTLP_PROTOCOL, value: {{ quote .protocol }}}
            {{- end }}
            {{- with .headersSecret }}
            - name: OTEL_EXPORTER_OTLP_HEADERS
              valueFrom:
                secretKeyRef: {name: {{ quote . }}, key: headers}
            {{- end }}
            {{- end }}
            {{- if $notifySecret }}
            - {name: GPULORE_NOTIFY_FILE, value: /etc/gpulore-notify/targets}
            - {name: GPULORE_NOTIFY_SEVERITY, value: {{ .Values.notify.severity | quote }}}
            - {name: GPULORE_PUBLIC_URL, value: {{ .Values.notify.publicUrl | quote }}}
            {{- end }}
            {{- with .Values.extraEnv }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - {name: http, containerPort: 4780}
          # None asks /readyz: it fails with the driver, which is when the history is wanted most.
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            failureThreshold: 150
          readinessProbe:
            {{- if .Values.health.readiness }}
            exec:
              command: [/usr/local/bin/gpulore, health, "--expect-gpus={{ int .Values.health.expectGpus }}"{{ if .Values.health.strict }}, --strict{{ end }}]
            timeoutSeconds: 10
            {{- else }}
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
            {{- end }}
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          resources:
            {{- toYaml .Values.resources | nindent 12 }}
          securityContext:
            runAsUser: {{ $user }}
            runAsGroup: 65532
            runAsNonRoot: {{ ne $user 0 }}
            readOnlyRootFilesystem: true
            {{- if $privileged }}
            privileged: true
            {{- else }}
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
            {{- end }}
          volumeMounts:
            - {name: store, mountPath: /var/lib/gpulore}
            - {name: token, mountPath: /etc/gpulore, readOnly: true}
            - {name: tmp, mountPath: /tmp}
            {{- if $notifySecret }}
            - {name: notify, mountPath: /etc/gpulore-notify, readOnly: true}
            {{- end }}
            {{- if $podLogDir }}
            - {name: pods, mountPath: /var/log/pods, readOnly: true}
            {{- end }}
            {{- if $kubeletDir }}
            - {name: pod-resources, mountPath: /var/lib/kubelet/pod-resources, readOnly: true}
            {{- end }}
            {{- if $fromHost }}
            - {name: driver, mountPath: /driver, readOnly: true, mountPropagation: HostToContainer}
            {{- end }}
      volumes:
        - name: store
          hostPath: {path: {{ .Values.store.hostPath | quote }}, type: DirectoryOrCreate}
        - name: token
          secret: {secretName: {{ include "gpulore.secret" . | quote }}, defaultMode: 288}
        - name: tmp
          emptyDir: {}
        {{- if $notifySecret }}
        - name: notify
          secret: {secretName: {{ quote $notifySecret }}, defaultMode: 288}
        {{- end }}
        {{- if $podLogDir }}
        - name: pods
          hostPath: {path: {{ quote $podLogDir }}}
        {{- end }}
        {{- if $kubeletDir }}
        # The directory, since a kubelet that restarts makes a new socket.
        - name: pod-resources
          hostPath: {path: {{ quote $kubeletDir }}, type: Directory}
        {{- end }}
        {{- if $fromHost }}
        - name: driver
          hostPath: {path: {{ .Values.driver.hostPath | quote }}, type: DirectoryOrCreate}
        {{- end }}
