# One broker with no authentication, whose data goes with its pod. Its address assumes the namespace callyard.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - kafka.yaml
configMapGenerator:
  - name: kafka
    files: [server.properties]
  - name: callyard
    behavior: merge
    literals: ["CALLYARD_BROKERS=kafka.callyard.svc:9092"]
