# Traces, dashboards and alerts on one machine. Every port is on loopback. See docs/backends.md.
name: rankwatch

services:
  # For RANKWATCH_AGENT or RANKWATCH_GATEWAY. A job that starts its own agent sends to the Collector.
  agent:
    build: .
    image: rankwatch-agent:0.1.0
    # Its stores are named after the host, and it resumes them at a restart.
    hostname: agent
    environment:
      RANKWATCH_TOKEN: ${RANKWATCH_TOKEN:-local-stack}
      OTEL_EXPORTER_OTLP_ENDPOINT: http://collector:4318
    ports:
      - 127.0.0.1:14317:4317
      - 127.0.0.1:14318:4318
    volumes:
      - runs:/var/lib/rankwatch
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as u; u.urlopen('http://127.0.0.1:4318/healthz', timeout=3)"]
    restart: unless-stopped

  collector:
    image: ghcr.io/open-telemetry/opentelemetry-collector-releases/opentelemetry-collector-contrib:0.159.0
    ports:
      - 127.0.0.1:4317:4317
      - 127.0.0.1:4318:4318
    volumes:
      - ./collector-config/collector.yaml:/etc/otelcol-contrib/config.yaml:ro
      - collector:/var/lib/otelcol
    depends_on:
      collector-volume:
        condition: service_completed_successfully
    restart: unless-stopped

  # The Collector runs as uid 10001 and has no shell, and a new volume belongs to root.
  collector-volume:
    image: busybox:1.37.0
    command: [chown, "10001:10001", /var/lib/otelcol]
    volumes:
      - collector:/var/lib/otelcol

  # Later releases drop the search API that Grafana's data source uses.
  jaeger:
    image: quay.io/jaegertracing/jaeger:2.19.0
    ports:
      - 127.0.0.1:16686:16686
    restart: unless-stopped

  prometheus:
    image: quay.io/prometheus/prometheus:v3.13.1
    command:
      - --config.file=/etc/prometheus/prometheus.yml
      - --storage.tsdb.path=/prometheus
      - --storage.tsdb.retention.time=30d
      - --storage.tsdb.retention.size=20GB
      - --web.enable-otlp-receiver
      - --web.external-url=http://localhost:9090
    ports:
      - 127.0.0.1:9090:9090
    volumes:
      - ./collector-config/prometheus:/etc/prometheus:ro
      - prometheus:/prometheus
    restart: unless-stopped

  alertmanager:
    image: quay.io/prometheus/alertmanager:v0.28.1
    command:
      - --config.file=/etc/alertmanager/alertmanager.yml
      - --storage.path=/alertmanager
      - --cluster.listen-address=
    ports:
      - 127.0.0.1:9093:9093
    volumes:
      - ./collector-config/alertmanager.yml:/etc/alertmanager/alertmanager.yml:ro
      - alertmanager:/alertmanager
    restart: unless-stopped

  loki:
    image: grafana/loki:3.7.6
    command: [-config.file=/etc/loki/rankwatch.yaml]
    volumes:
      - ./collector-config/loki.yaml:/etc/loki/rankwatch.yaml:ro
      - loki:/loki
    restart: unless-stopped

  grafana:
    image: grafana/grafana:13.1.0
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      # A viewer may not open Explore, where a finding's link to its trace leads.
      GF_AUTH_ANONYMOUS_ORG_ROLE: Editor
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/job.json
    ports:
      - 127.0.0.1:3000:3000
    volumes:
      - ./collector-config/grafana/provisioning:/etc/grafana/provisioning:ro
      - ./collector-config/grafana/dashboards:/etc/grafana/dashboards:ro
      - grafana:/var/lib/grafana
    restart: unless-stopped

volumes:
  alertmanager:
  collector:
  grafana:
  loki:
  prometheus:
  runs:
