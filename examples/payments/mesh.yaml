# In the environment that `scripts/install.sh venv-mcp1` makes:
#   reach dev examples/payments/mesh.yaml
#   python3 examples/payments/checkout.py order-1 --crash
#   python3 examples/payments/checkout.py order-1
namespace: demo
agents:
  - id: you
  - id: payments
    command: python3 payment_server.py
    replicas: 2
    mcp_path: /mcp
    profile: profile.yaml
