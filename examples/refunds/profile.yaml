# No agent may refund for itself: the call must be on behalf of a token's subject.
capabilities:
  - name: refund
    on_behalf_of: []
