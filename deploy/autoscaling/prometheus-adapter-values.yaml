# Values for the prometheus-community/prometheus-adapter chart, which serves the metric to hpa.yaml.
prometheus:
  url: http://prometheus-operated.monitoring.svc
  port: 9090
rules:
  default: false
  external:
    - seriesQuery: kv_coordinator_desired_instances
      # The engines need not be in the coordinator's namespace.
      resources: {namespaced: false}
      # Every replica of the coordinator reports the whole model's need, so this is max and not sum.
      metricsQuery: max by (model, role) (<<.Series>>{<<.LabelMatchers>>})
