# For Prometheus, vmalert, Mimir and Thanos, on pushed or scraped series.
# Pushed points arrive up to a minute late and never get a staleness marker, so each rule says how far it looks back.
groups:
  - name: gpulore-hardware
    rules:
      - alert: GpuHardwareFault
        # The finding's own severity, warning or critical, is the alert's. A node of an earlier release sends no action.
        expr: |
          max by (host_name, gpu_index, hw_id, kind, severity, action) (
            last_over_time(gpulore_finding{hardware="true", severity!="info", action!~"none|watch|restart_job"}[5m])
          ) == 1
        annotations:
          summary: "{{ with $labels.gpu_index }}GPU {{ . }} of {{ end }}{{ $labels.host_name }} has a fault: {{ $labels.kind }}"
          description: "{{ with $labels.action }}Its action is {{ . }}. {{ end }}Run gpulore diagnose on the node for the evidence and what to do."

      - alert: GpuNotObserved
        expr: max by (host_name, gpu_index, hw_id) (last_over_time(gpulore_gpu_up{hw_parent=""}[5m])) == 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "GPU {{ $labels.gpu_index }} of {{ $labels.host_name }} gives no readings"
          description: Run gpulore gpus on the node for the cause. If it was removed on purpose, run gpulore forget.

      - alert: GpuXid
        # Counts start afresh after a reboot, so it goes by the time. The rest is for nodes of an earlier release: the
        # sum shows the first XID of a number, and each count a repeat that a push has led in with a 0.
        expr: |
          max by (host_name, gpu_index, hw_id) (last_over_time(gpulore_xid_last_seen_seconds[15m])) > time() - 900
          or increase((sum by (host_name, gpu_index, hw_id) (
            max by (host_name, gpu_index, hw_id, xid, severity) (last_over_time(gpulore_xid_count_total[2m]))
          ))[15m:1m]) > 0
          or max by (host_name, gpu_index, hw_id) (increase(gpulore_xid_count_total[15m])) > 0
        labels:
          severity: info
        annotations:
          summary: "GPU {{ $labels.gpu_index }} of {{ $labels.host_name }} reported an XID"
          description: Run gpulore events --kinds xid on the node. One that hardware caused is also a GpuHardwareFault.

  - name: gpulore-jobs
    rules:
      - alert: GpuJobInTrouble
        expr: |
          max by (host_name, gpu_index, hw_id, kind, action, process_pid) (
            last_over_time(gpulore_finding{hardware="false", severity!="info"}[5m])
          ) == 1
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "A job on GPU {{ $labels.gpu_index }} of {{ $labels.host_name }} has a problem: {{ $labels.kind }}"
          description: Run gpulore diagnose on the node for the job and its owner. This is no reason to drain the node.

  - name: gpulore-recorder
    rules:
      - alert: GpuloreSilent
        expr: |
          group by (host_name) (last_over_time(gpulore_gpu_up[6h]))
          unless group by (host_name) (last_over_time(gpulore_gpu_up[10m]))
        labels:
          severity: warning
        annotations:
          summary: "Nothing has come from {{ $labels.host_name }} for ten minutes"
          description: The node, gpulore or its export is down. Run gpulore status there.

      - alert: GpuloreExportLagging
        # A node that cannot push cannot push this either: it takes a scrape, and GpuloreSilent covers the rest.
        expr: max by (host_name) (last_over_time(gpulore_export_lag_seconds[5m])) > 600
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "The export of {{ $labels.host_name }} is more than ten minutes behind"
          description: Run gpulore status there for the last error. The backlog is sent once the backend takes it.

      - alert: GpulorePointsRefused
        expr: max by (host_name) (increase(gpulore_export_refused_points_total[30m])) > 0
        labels:
          severity: warning
        annotations:
          summary: "The backend refused points from {{ $labels.host_name }}"
          description: Run gpulore status there for its answer. Most often it does not accept late points.
