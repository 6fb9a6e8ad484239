# yaml-language-server: $schema=profile.schema.json
#
# What an agent offers and asks of its callers; docs/capabilities.md explains each key.

agent_id: supplier
display_name: Supplier evaluation
version: "1.10"
groups: [buying/eu]

rate_limit:
  rps: 50
  burst: 100
  per_context_per_minute: 30

capabilities:
  - name: supplier.evaluate
    description: Ranks suppliers by how late they deliver.
    llm_hint: Ask before ordering from a supplier for the first time.
    path: /evaluate
    intents: [plan]
    effect: read
    input_schema:
      type: object
      required: [query]
      properties:
        query: {type: string, minLength: 1}
        limit: {type: integer, minimum: 1}
    output_format:
      type: object
      required: [suppliers]
      properties:
        suppliers: {type: array}
        confidence: {type: number, minimum: 0, maximum: 1}

  - name: supplier.order
    description: Places an order.
    path: /orders/*
    intents: [execute, validate]
    idempotency: {key: arguments, within: 10m}
    required_claims: [agent-reach.roles.partner]
    sensitive: true
