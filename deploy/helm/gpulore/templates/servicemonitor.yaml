{{- if or .Values.serviceMonitor.enabled (.Values.serviceMonitor.dcgm).enabled }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- include "gpulore.metadata" . | nindent 2 }}
    {{- with .Values.serviceMonitor.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  selector:
    matchLabels:
      {{- include "gpulore.selector" . | nindent 6 }}
  endpoints:
    {{- if .Values.serviceMonitor.enabled }}
    - port: http
      path: /metrics
      interval: {{ .Values.serviceMonitor.interval }}
      authorization:
        credentials: {name: {{ include "gpulore.secret" . | quote }}, key: token}
    {{- end }}
    {{- if (.Values.serviceMonitor.dcgm).enabled }}
    - port: http
      path: /metrics/dcgm
      interval: {{ .Values.serviceMonitor.interval }}
      honorLabels: {{ .Values.serviceMonitor.dcgm.honorLabels | default false }}
      authorization:
        credentials: {name: {{ include "gpulore.secret" . | quote }}, key: token}
      relabelings:
        # Both endpoints are one port, so their `up` would otherwise be one series.
        - {action: replace, targetLabel: endpoint, replacement: dcgm}
        {{- with .Values.serviceMonitor.dcgm.job }}
        - {action: replace, targetLabel: job, replacement: {{ quote . }}}
        {{- end }}
    {{- end }}
{{- end }}
