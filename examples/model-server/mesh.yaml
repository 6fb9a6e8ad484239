# Start a model server on port 8000, then:
#   reach dev examples/model-server/mesh.yaml
#   AGENT_REACH_URL=<the address that it prints> python examples/model-server/ask.py
namespace: demo
agents:
  - id: you
  - id: model
    port: 8000
    profile: profile.yaml
    # In a sidecar's settings, this is agent.health.
    health:
      metrics_path: /metrics
      # For llama.cpp, llamacpp:requests_deferred; for TGI, tgi_queue_size.
      backlog_metric: vllm:num_requests_waiting
      # Open calls count as backlog too, so keep this at or above concurrency.max.
      backlog_threshold: 8
