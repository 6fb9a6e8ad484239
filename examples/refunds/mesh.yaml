# reach dev examples/refunds/mesh.yaml prints a curl line for each user. Add to its URL: refund?amount=900
namespace: demo
settings:
  policy: {gateways: [demo/gateway]}
tokens:
  alice: {roles: [manager]}
  bob: {}
agents:
  - id: gateway
    settings: {gateway: {}}
  - id: orchestrator
    command: python3 orchestrator.py
  - id: specialist
    command: python3 specialist.py
  - id: billing
    command: python3 billing.py
    mcp_path: /mcp
    profile: profile.yaml
    policy: {rego: policy.rego}
