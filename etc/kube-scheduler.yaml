# For `shardsched config import`.
apiVersion: kubescheduler.config.k8s.io/v1
kind: KubeSchedulerConfiguration
percentageOfNodesToScore: 50
profiles:
  - schedulerName: default-scheduler
  - schedulerName: bin-packing
    plugins:
      permit:
        enabled:
          - name: Coscheduling
      score:
        enabled:
          - name: NodeResourcesFit
            weight: 5
        disabled:
          - name: NodeResourcesBalancedAllocation
          - name: PodTopologySpread
    pluginConfig:
      - name: NodeResourcesFit
        args:
          scoringStrategy:
            type: MostAllocated
            resources:
              - {name: cpu, weight: 1}
              - {name: memory, weight: 1}
              - {name: nvidia.com/gpu, weight: 3}
extenders:
  - urlPrefix: http://127.0.0.1:8888/gpu
    filterVerb: filter
    preemptVerb: preempt
    httpTimeout: 2s500ms
    ignorable: true
    managedResources:
      - name: nvidia.com/gpu
