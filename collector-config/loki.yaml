# One process, with its data in a volume.
auth_enabled: false

analytics:
  reporting_enabled: false

server:
  http_listen_port: 3100

common:
  instance_addr: 127.0.0.1
  path_prefix: /loki
  replication_factor: 1
  ring:
    kvstore:
      store: inmemory
  storage:
    filesystem:
      chunks_directory: /loki/chunks
      rules_directory: /loki/rules

schema_config:
  configs:
    - from: "2024-01-01"
      store: tsdb
      object_store: filesystem
      schema: v13
      index:
        prefix: index_
        period: 24h

limits_config:
  allow_structured_metadata: true
  otlp_config:
    resource_attributes:
      # The defaults index service.instance.id and k8s.pod.name: a new stream for each rank of each attempt.
      ignore_defaults: true
      attributes_config:
        - action: index_label
          attributes: [service.name, service.namespace, k8s.namespace.name]
