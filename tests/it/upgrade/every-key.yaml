# Every key and fixed value of config/profile.schema.json; the test names those that are missing.
# The last release posts {"id": 1, "task_spec": {}}, with an Idempotency-Key, to each capability
# that has no protocol and needs no claim.

agent_id: worker
namespace: demo
display_name: Worker
version: "1.10"
groups: [buying/eu]
skills: [{id: buy, name: Buying, description: Buys., tags: [shop], examples: [Buy bolts.]}]
auth: {required_claims: [], grantable: [partner], type: mtls, ca: unused}
rate_limit: {rps: 1000, burst: 1000, per_context_per_minute: 1000, per_caller: {rps: 1000}}
idempotency: {key: arguments, scope: caller, within: 10m, keep_answer: 1m}
concurrency: {max: 4, queue: 8}
endpoints: {}
status_hook: unused

capabilities:
  - name: look
    description: Looks.
    llm_hint: Look first.
    path: /work/look
    other_paths: [/work/see]
    effect: read
    input_schema: {required: [id]}
    output_format: {required: [run]}
    convert_tables: true
    concurrency: {max: 2}
  - name: order
    effect: write
    long_running: true
    exclusive: true
    execute_once: true
    sensitive: true
    task_spec: true
  - {name: by-field, idempotency: {key: [/id], scope: agent}}
  - {name: by-header, idempotency: {key: header, retry_on: [503, tool_error]}}
  - {name: unkeyed, idempotency: {key: none}}
  - name: guarded
    intents: [plan, execute, validate, delegate]
    required_claims: [partner]
    on_behalf_of: [tier=gold]
  - {name: a2a, protocol: a2a, path: /rpc}
  - {name: mcp, protocol: mcp}
  - {name: pay, protocol: mcp-tool}
