apiVersion: v1
kind: Service
metadata:
  {{- include "gpulore.metadata" . | nindent 2 }}
spec:
  # The history of an unfit node is the one that is wanted.
  publishNotReadyAddresses: {{ .Values.health.readiness }}
  # Each pod knows its own node alone, so there is nothing to balance.
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    {{- include "gpulore.selector" . | nindent 4 }}
  ports:
    - {name: http, port: 4780, targetPort: http}
