apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: callyard
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: callyard}
  podMetricsEndpoints:
    - {port: http, path: /metrics, interval: 30s}
