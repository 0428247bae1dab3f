# promtool test rules deploy/alerts/rules.test.yaml
rule_files: [rules.yaml]
evaluation_interval: 1m

tests:
  - name: a hardware fault fires once, pushed and scraped alike, until it is cured
    interval: 1m
    input_series:
      - series: gpulore_finding{host_name="a", gpu_index="0", hw_id="GPU-0", kind="ecc", severity="critical", hardware="true"}
        values: 1x10 0x10
      - series: gpulore_finding{host_name="a", gpu_index="0", hw_id="GPU-0", kind="ecc", severity="critical", hardware="true", job="scrape"}
        values: 1x10 0x10
      - series: gpulore_finding{host_name="a", gpu_index="0", hw_id="GPU-0", kind="row_remap", severity="info", hardware="true"}
        values: 1x20
    alert_rule_test:
      - eval_time: 8m
        alertname: GpuHardwareFault
        exp_alerts:
          - exp_labels: {host_name: "a", gpu_index: "0", hw_id: "GPU-0", kind: "ecc", severity: "critical"}
            exp_annotations:
              summary: "GPU 0 of a has a fault: ecc"
              description: "Run gpulore diagnose on the node for the evidence and what to do."
      - {eval_time: 8m, alertname: GpuJobInTrouble, exp_alerts: []}
      - {eval_time: 11m, alertname: GpuHardwareFault, exp_alerts: []}

  - name: a fault's action is a label, a machine's needs no GPU, and what needs no operator is no alert
    interval: 1m
    input_series:
      - series: gpulore_finding{host_name="a", kind="driver_unavailable", severity="critical", hardware="true", action="reboot"}
        values: 1x10
      - series: gpulore_finding{host_name="b", gpu_index="0", hw_id="GPU-0", kind="xid", severity="warning", hardware="true", action="restart_job"}
        values: 1x10
    alert_rule_test:
      - eval_time: 1m
        alertname: GpuHardwareFault
        exp_alerts:
          - exp_labels: {host_name: "a", kind: "driver_unavailable", severity: "critical", action: "reboot"}
            exp_annotations:
              summary: "a has a fault: driver_unavailable"
              description: "Its action is reboot. Run gpulore diagnose on the node for the evidence and what to do."

  - name: a job's trouble is not the hardware's, and information is no alert
    interval: 1m
    input_series:
      - series: gpulore_finding{host_name="a", gpu_index="0", hw_id="GPU-0", kind="memory_leak", severity="warning", hardware="false", process_pid="7"}
        values: 1x10
      - series: gpulore_finding{host_name="a", gpu_index="0", hw_id="GPU-0", kind="power_capped", severity="info", hardware="false"}
        values: 1x10
    alert_rule_test:
      - {eval_time: 4m, alertname: GpuJobInTrouble, exp_alerts: []}
      - eval_time: 6m
        alertname: GpuJobInTrouble
        exp_alerts:
          - exp_labels: {host_name: "a", gpu_index: "0", hw_id: "GPU-0", kind: "memory_leak", process_pid: "7", severity: "warning"}
            exp_annotations:
              summary: "A job on GPU 0 of a has a problem: memory_leak"
              description: "Run gpulore diagnose on the node for the job and its owner. This is no reason to drain the node."
      - {eval_time: 6m, alertname: GpuHardwareFault, exp_alerts: []}
      - {eval_time: 16m, alertname: GpuJobInTrouble, exp_alerts: []}

  - name: a GPU that stays unobserved fires, and a short pause does not
    interval: 1m
    input_series:
      - series: gpulore_gpu_up{host_name="a", gpu_index="0", hw_id="GPU-0"}
        values: 1 0 0 1 1 0x10
    alert_rule_test:
      - {eval_time: 2m, alertname: GpuNotObserved, exp_alerts: []}
      - eval_time: 11m
        alertname: GpuNotObserved
        exp_alerts:
          - exp_labels: {host_name: "a", gpu_index: "0", hw_id: "GPU-0", severity: "warning"}
            exp_annotations:
              summary: "GPU 0 of a gives no readings"
              description: "Run gpulore gpus on the node for the cause. If it was removed on purpose, run gpulore forget."
      - {eval_time: 11m, alertname: GpuloreSilent, exp_alerts: []}

  - name: the first XID of a number fires, and a restart of the recorder does not
    interval: 1m
    input_series:
      - series: gpulore_xid_count_total{host_name="a", gpu_index="0", hw_id="GPU-0"}
        values: 0x70
      - series: gpulore_xid_count_total{host_name="a", gpu_index="0", hw_id="GPU-0", xid="31", severity="warning"}
        values: _x20 1x25
    alert_rule_test:
      - {eval_time: 19m, alertname: GpuXid, exp_alerts: []}
      - eval_time: 21m
        alertname: GpuXid
        exp_alerts:
          - exp_labels: {host_name: "a", gpu_index: "0", hw_id: "GPU-0", severity: "info"}
            exp_annotations:
              summary: "GPU 0 of a reported an XID"
              description: "Run gpulore events --kinds xid on the node. One that hardware caused is also a GpuHardwareFault."
      - {eval_time: 40m, alertname: GpuXid, exp_alerts: []}
      - {eval_time: 55m, alertname: GpuXid, exp_alerts: []}

  - name: an XID that comes again at once after a reboot fires, though its count is the same
    interval: 1m
    input_series:
      - series: gpulore_xid_count_total{host_name="a", gpu_index="0", hw_id="GPU-0", xid="79", severity="critical"}
        values: 1x30 _x4 1x30
      - series: gpulore_xid_last_seen_seconds{host_name="a", gpu_index="0", hw_id="GPU-0"}
        values: 0x30 _x4 2090x30
    alert_rule_test:
      - {eval_time: 34m, alertname: GpuXid, exp_alerts: []}
      - eval_time: 36m
        alertname: GpuXid
        exp_alerts:
          - exp_labels: {host_name: "a", gpu_index: "0", hw_id: "GPU-0", severity: "info"}
            exp_annotations:
              summary: "GPU 0 of a reported an XID"
              description: "Run gpulore events --kinds xid on the node. One that hardware caused is also a GpuHardwareFault."
      - {eval_time: 51m, alertname: GpuXid, exp_alerts: []}

  - name: from a node of an earlier release, a repeat after a reboot fires too
    interval: 1m
    input_series:
      - series: gpulore_xid_count_total{host_name="a", gpu_index="0", hw_id="GPU-0"}
        values: 0x30 _x3 0x30
      - series: gpulore_xid_count_total{host_name="a", gpu_index="0", hw_id="GPU-0", xid="79", severity="critical"}
        values: 1x30 _x6 1x27
    alert_rule_test:
      - {eval_time: 36m, alertname: GpuXid, exp_alerts: []}
      - eval_time: 38m
        alertname: GpuXid
        exp_alerts:
          - exp_labels: {host_name: "a", gpu_index: "0", hw_id: "GPU-0", severity: "info"}
            exp_annotations:
              summary: "GPU 0 of a reported an XID"
              description: "Run gpulore events --kinds xid on the node. One that hardware caused is also a GpuHardwareFault."

  - name: a node that stops sending is silent
    interval: 1m
    input_series:
      - series: gpulore_gpu_up{host_name="a", gpu_index="0", hw_id="GPU-0"}
        values: 1x5
      - series: gpulore_gpu_up{host_name="b", gpu_index="0", hw_id="GPU-1"}
        values: 1x30
    alert_rule_test:
      - {eval_time: 12m, alertname: GpuloreSilent, exp_alerts: []}
      - eval_time: 20m
        alertname: GpuloreSilent
        exp_alerts:
          - exp_labels: {host_name: "a", severity: "warning"}
            exp_annotations:
              summary: "Nothing has come from a for ten minutes"
              description: "The node, gpulore or its export is down. Run gpulore status there."

  - name: a growing lag and refused points fire, and end
    interval: 1m
    input_series:
      - series: gpulore_export_lag_seconds{host_name="a"}
        values: 0+60x20 15x40
      - series: gpulore_export_refused_points_total{host_name="a"}
        values: 0x10 500x50
    alert_rule_test:
      - {eval_time: 10m, alertname: GpuloreExportLagging, exp_alerts: []}
      - eval_time: 18m
        alertname: GpuloreExportLagging
        exp_alerts:
          - exp_labels: {host_name: "a", severity: "warning"}
            exp_annotations:
              summary: "The export of a is more than ten minutes behind"
              description: "Run gpulore status there for the last error. The backlog is sent once the backend takes it."
      - {eval_time: 22m, alertname: GpuloreExportLagging, exp_alerts: []}
      - {eval_time: 9m, alertname: GpulorePointsRefused, exp_alerts: []}
      - eval_time: 12m
        alertname: GpulorePointsRefused
        exp_alerts:
          - exp_labels: {host_name: "a", severity: "warning"}
            exp_annotations:
              summary: "The backend refused points from a"
              description: "Run gpulore status there for its answer. Most often it does not accept late points."
      - {eval_time: 50m, alertname: GpulorePointsRefused, exp_alerts: []}
