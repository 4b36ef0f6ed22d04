# For a Kafka with TLS or SASL, give each trigger an authenticationRef to a TriggerAuthentication of your own.
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: callyard-worker
spec:
  scaleTargetRef: {name: callyard-worker}
  minReplicaCount: 2
  maxReplicaCount: 12 # The partition count. More would sit idle.
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        scaleDown: # No lag does not mean no work, so let go slowly.
          stabilizationWindowSeconds: 600
          policies:
            - {type: Pods, value: 1, periodSeconds: 120}
  triggers:
    - type: kafka
      metadata:
        bootstrapServersFromEnv: CALLYARD_BROKERS
        consumerGroup: callyard.workers
        topic: callyard.requests
        lagThreshold: "500"
        offsetResetPolicy: earliest
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: callyard-clock
spec:
  scaleTargetRef: {name: callyard-clock}
  minReplicaCount: 2
  maxReplicaCount: 12 # The partition count. More would sit idle.
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        scaleDown: # No lag does not mean no work, so let go slowly.
          stabilizationWindowSeconds: 600
          policies:
            - {type: Pods, value: 1, periodSeconds: 120}
  triggers: # One for each tool.
    - type: kafka
      metadata:
        bootstrapServersFromEnv: CALLYARD_BROKERS
        consumerGroup: callyard.tools.get_time
        topic: callyard.tools.get_time
        lagThreshold: "200" # Running calls count as lag, so stay under CALLYARD_TOOL_CONCURRENCY.
        offsetResetPolicy: earliest
