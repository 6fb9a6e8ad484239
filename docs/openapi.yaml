openapi: 3.1.0
info:
  title: Agent-Reach local API
  version: "1.3"
  description: |
    What a sidecar serves to its own agent, on loopback. Whoever can reach this port acts as that agent.

    A request that names an agent by an `<agent>.reach` host or by `Agent-Reach-Target` is passed to
    that agent whole, whatever its path. Any other route than those below is answered `not_found`.
    An answer with `Agent-Reach-Error` comes from a sidecar, and never from an agent.
  license: {name: Apache-2.0, identifier: Apache-2.0}
servers:
  - url: http://127.0.0.1:8910
    description: The value of AGENT_REACH_URL.

paths:
  /agents/{agent}/{path}:
    summary: Call a path on an agent, with any method.
    parameters:
      - $ref: "#/components/parameters/Agent"
      - {name: path, in: path, required: true, schema: {type: string}, description: "May hold slashes, and is passed on byte for byte. If it is empty, the call goes to the intent's endpoint."}
      - $ref: "#/components/parameters/Intent"
      - $ref: "#/components/parameters/ContextId"
      - $ref: "#/components/parameters/Delegation"
      - $ref: "#/components/parameters/MessageId"
      - $ref: "#/components/parameters/SessionId"
      - $ref: "#/components/parameters/Timeout"
      - $ref: "#/components/parameters/Prefer"
      - $ref: "#/components/parameters/Callback"
    get:
      operationId: getFromAgent
      responses: &called
        "202": {$ref: "#/components/responses/Running"}
        4XX: {$ref: "#/components/responses/Failed"}
        5XX: {$ref: "#/components/responses/Failed"}
        default: {$ref: "#/components/responses/Answer"}
    post: {operationId: postToAgent, requestBody: {$ref: "#/components/requestBodies/Any"}, responses: *called}
    put: {operationId: putToAgent, requestBody: {$ref: "#/components/requestBodies/Any"}, responses: *called}
    patch: {operationId: patchAtAgent, requestBody: {$ref: "#/components/requestBodies/Any"}, responses: *called}
    delete: {operationId: deleteAtAgent, responses: *called}

  /capabilities/{name}:
    summary: Call whichever agent offers a capability.
    description: Other methods pass too, and so does a path below a capability that covers a subtree.
    parameters:
      - {name: name, in: path, required: true, schema: {type: string}}
      - {name: Agent-Reach-Namespace, in: header, schema: {type: string}, description: "Default: the caller's."}
      - {name: Agent-Reach-Group, in: header, schema: {type: string}, description: Only agents in this group or below it.}
      - $ref: "#/components/parameters/Intent"
      - $ref: "#/components/parameters/ContextId"
      - $ref: "#/components/parameters/Delegation"
      - $ref: "#/components/parameters/MessageId"
      - $ref: "#/components/parameters/SessionId"
      - $ref: "#/components/parameters/Timeout"
      - $ref: "#/components/parameters/Prefer"
      - $ref: "#/components/parameters/Callback"
    post: {operationId: callCapability, requestBody: {$ref: "#/components/requestBodies/Any"}, responses: *called}

  /v1/reach:
    post:
      operationId: sendEnvelope
      summary: Call, register or discover, with everything in one JSON document.
      requestBody:
        required: true
        content: {application/json: {schema: {$ref: "#/components/schemas/Envelope"}}}
      responses:
        2XX: {$ref: "#/components/responses/Reply"}
        4XX: {$ref: "#/components/responses/Reply"}
        5XX: {$ref: "#/components/responses/Reply"}

  /v1/agents:
    get:
      operationId: listAgents
      summary: The agents of one namespace.
      parameters:
        - {name: namespace, in: query, schema: {type: string}, description: "Default: the caller's."}
        - {name: group, in: query, schema: {type: string}}
        - {name: capability, in: query, schema: {type: string}}
      responses:
        "200":
          description: The catalogue.
          content:
            application/json:
              schema:
                type: object
                required: [namespace, agents]
                properties:
                  namespace: {type: string}
                  agents: {type: array, items: {$ref: "#/components/schemas/Agent"}}
        "400": {$ref: "#/components/responses/Refused"}
        "503": {$ref: "#/components/responses/Refused"}

  /v1/agents/{agent}:
    parameters: [$ref: "#/components/parameters/Agent"]
    get:
      operationId: getAgent
      summary: One agent, with its profile and instances.
      responses:
        "200":
          description: The agent.
          content: {application/json: {schema: {$ref: "#/components/schemas/Agent"}}}
        "400": {$ref: "#/components/responses/Refused"}
        "404": {$ref: "#/components/responses/Refused"}
        "503": {$ref: "#/components/responses/Refused"}

  /v1/profile:
    get:
      operationId: getProfile
      summary: This instance's profile.
      responses:
        "200": {$ref: "#/components/responses/OwnProfile"}
        "400": {$ref: "#/components/responses/Refused"}
    put:
      operationId: putProfile
      summary: Replace what this instance has added to its profile file.
      requestBody:
        required: true
        content: {application/json: {schema: {$ref: "#/components/schemas/Profile"}}}
      responses:
        "200": {$ref: "#/components/responses/OwnProfile"}
        "400": {$ref: "#/components/responses/Refused"}
        "403": {$ref: "#/components/responses/Refused"}
        "413": {$ref: "#/components/responses/Refused"}

  /v1/sessions/{agent}/{session}:
    parameters: [$ref: "#/components/parameters/Agent", $ref: "#/components/parameters/Session"]
    get:
      operationId: getSession
      summary: What is needed to resume a session.
      responses:
        "200":
          description: The snapshot.
          content:
            application/json:
              schema:
                type: object
                required: [session_id, turn_count, last_message_id, recent_context]
                properties:
                  session_id: {type: string}
                  turn_count: {type: integer}
                  last_message_id: {type: string}
                  recent_context: {type: array, maxItems: 5, items: {$ref: "#/components/schemas/Turn"}}
        4XX: {$ref: "#/components/responses/Refused"}
        5XX: {$ref: "#/components/responses/Refused"}
    delete:
      operationId: hangUp
      summary: End a session.
      responses:
        "204": {description: It has ended.}
        4XX: {$ref: "#/components/responses/Refused"}
        5XX: {$ref: "#/components/responses/Refused"}

  /v1/sessions/{agent}/{session}/replay:
    parameters: [$ref: "#/components/parameters/Agent", $ref: "#/components/parameters/Session"]
    get:
      operationId: getReplay
      summary: A session's finished turns, oldest first.
      responses:
        "200":
          description: The record.
          content:
            application/json:
              schema:
                type: object
                required: [agent, session_id, turns]
                properties:
                  agent: {type: string}
                  session_id: {type: string}
                  turns: {type: array, items: {$ref: "#/components/schemas/Turn"}}
        4XX: {$ref: "#/components/responses/Refused"}
        5XX: {$ref: "#/components/responses/Refused"}

  /v1/calls/{agent}:
    parameters: [$ref: "#/components/parameters/Agent"]
    get:
      operationId: listCalls
      summary: Keyed calls with no known outcome, oldest first. The called agent sees every caller's.
      parameters: [{name: state, in: query, required: true, schema: {enum: [unknown, running]}}]
      responses:
        "200":
          description: Up to 1,000 calls.
          content:
            application/json:
              schema:
                type: object
                required: [calls, truncated]
                properties:
                  truncated: {type: boolean}
                  calls:
                    type: array
                    items:
                      type: object
                      properties:
                        id: {type: string, description: What settles or cancels it.}
                        state: {enum: [unknown, running]}
                        caller: {type: string}
                        message_id: {type: string}
                        capability: {type: [string, "null"]}
                        instance: {type: string}
                        trace_id: {type: [string, "null"]}
                        started_at: {type: string, format: date-time}
                        deadline: {type: string, format: date-time}
        4XX: {$ref: "#/components/responses/Refused"}
        5XX: {$ref: "#/components/responses/Refused"}

  /v1/calls/{agent}/{message}:
    parameters:
      - $ref: "#/components/parameters/Agent"
      - {name: message, in: path, required: true, schema: {type: string}, description: The message id.}
    get:
      operationId: getCall
      summary: The state of a keyed or async call, or the agent's answer to it.
      responses: *called
    delete:
      operationId: cancelCall
      summary: Stop a running call, by the id that the list gives. It never runs again.
      responses:
        "200":
          description: Done.
          content:
            application/json:
              schema:
                type: object
                required: [id, state]
                properties: {id: {type: string}, state: {enum: [cancelled]}}
        4XX: {$ref: "#/components/responses/Refused"}
        5XX: {$ref: "#/components/responses/Refused"}

  /v1/calls/{agent}/{id}/settle:
    parameters:
      - $ref: "#/components/parameters/Agent"
      - {name: id, in: path, required: true, schema: {type: string}, description: As the list gives it.}
    post:
      operationId: settleCall
      summary: Record how a call with an unknown outcome ended. Only the called agent's own sidecar may.
      requestBody:
        required: true
        content:
          application/json:
            schema: {type: object, required: [ran], properties: {ran: {type: boolean}}}
      responses:
        "200":
          description: Done.
          content:
            application/json:
              schema:
                type: object
                required: [id, state]
                properties: {id: {type: string}, state: {enum: [ran, not_run]}}
        4XX: {$ref: "#/components/responses/Refused"}
        5XX: {$ref: "#/components/responses/Refused"}

  /v1/contexts/{id}/stop:
    post:
      operationId: stopContext
      summary: Stop a context that this caller began, across the mesh, for an hour.
      parameters:
        - {name: id, in: path, required: true, schema: {type: string, format: uuid}}
      responses:
        "202":
          description: The stop is on its way to every sidecar. It holds only for calls whose context this caller began.
          content:
            application/json:
              schema:
                type: object
                required: [context_id, initiator, until]
                properties:
                  context_id: {type: string, format: uuid}
                  initiator: {type: string, description: This agent or gateway.}
                  until: {type: string, format: date-time}
        4XX: {$ref: "#/components/responses/Refused"}
        "503": {$ref: "#/components/responses/Refused"}

  /v1/doctor:
    get:
      operationId: examine
      summary: The checks of `reach doctor`.
      responses:
        "200":
          description: The findings, whether or not a check failed.
          content: {application/json: {schema: {$ref: "#/components/schemas/Examination"}}}

  /v1/store/accept-loss:
    post:
      operationId: acceptLoss
      summary: Accept that Redis has lost this agent's data, for all its replicas.
      responses:
        "200":
          description: No loss is left to accept.
          content:
            application/json:
              schema:
                type: object
                required: [accepted, noticed_at]
                properties:
                  accepted: {type: boolean, description: There was one.}
                  noticed_at: {type: [string, "null"], format: date-time}
        "400": {$ref: "#/components/responses/Refused"}
        "503": {$ref: "#/components/responses/Refused"}

  /v1/drain:
    post:
      operationId: drain
      summary: Stop taking calls.
      parameters:
        - {name: wait, in: query, allowEmptyValue: true, schema: {type: string}, description: "Unless `false`, answer when the drain has ended."}
      responses:
        "200":
          description: The drain has ended.
          content:
            application/json:
              schema:
                type: object
                required: [open_calls]
                properties:
                  open_calls: {type: integer, description: Calls that were still open at drain.timeout.}
        "202":
          description: The drain has begun.
          content:
            application/json:
              schema: {type: object, required: [state], properties: {state: {const: draining}}}
    delete:
      operationId: resume
      summary: Take calls again, once any drain has ended.
      responses:
        "200":
          description: It takes calls.
          content:
            application/json:
              schema: {type: object, required: [state], properties: {state: {const: serving}}}
        "503": {$ref: "#/components/responses/Refused"}

  /v1/restrictions:
    get:
      operationId: listRestrictions
      summary: This agent's callers that are denied or slowed.
      responses:
        "200": {$ref: "#/components/responses/Restrictions"}
        "400": {$ref: "#/components/responses/Refused"}

  /v1/restrictions/{agent}:
    parameters:
      - $ref: "#/components/parameters/Agent"
    put:
      operationId: restrict
      summary: Deny or slow that caller, at all of this agent's replicas.
      requestBody:
        required: true
        content:
          application/json:
            schema:
              type: object
              required: [rps]
              properties:
                rps: {type: number, description: Calls a second at each instance. 0 denies the caller.}
                for: {type: string, default: 24h, description: From 1s to 30d.}
      responses:
        "200": {$ref: "#/components/responses/Restrictions"}
        default: {$ref: "#/components/responses/Refused"}
    delete:
      operationId: liftRestriction
      summary: End that caller's restriction, if it has one.
      responses:
        "200": {$ref: "#/components/responses/Restrictions"}
        default: {$ref: "#/components/responses/Refused"}

components:
  parameters:
    Agent: {name: agent, in: path, required: true, schema: {type: string}, description: "`<id>` or `<id>.<namespace>`."}
    Session: {name: session, in: path, required: true, schema: {type: string}}
    Intent: {name: Agent-Reach-Intent, in: header, schema: {$ref: "#/components/schemas/Intent"}}
    ContextId: {name: Agent-Reach-Context-ID, in: header, schema: {type: string, format: uuid}, description: "A UUIDv4. Default: a new one."}
    Delegation: {name: Agent-Reach-Delegation, in: header, schema: {type: string}, description: "The handle of the call being served, whose chain this one continues."}
    MessageId: {name: Agent-Reach-Message-ID, in: header, schema: {type: string, maxLength: 256}, description: Calls with one id run once. `Idempotency-Key` is an alias.}
    SessionId: {name: Agent-Reach-Session-ID, in: header, schema: {type: string, maxLength: 128}, description: "A session's id, or `new`."}
    Timeout: {name: Agent-Reach-Timeout-Ms, in: header, schema: {type: integer, minimum: 1, maximum: 900000}}
    Prefer: {name: Prefer, in: header, schema: {type: string}, description: "`respond-async` asks for a 202 at once."}
    Callback: {name: Agent-Reach-Callback, in: header, schema: {type: string}, description: A path of the calling agent that the result is posted to.}

  requestBodies:
    Any: {description: Whatever the agent takes., content: {"*/*": {}}}

  headers:
    Text: {required: true, schema: {type: string}}
    IfAny: {schema: {type: string}}

  responses:
    Restrictions:
      description: Those that are in force.
      content:
        application/json:
          schema:
            type: object
            required: [agent, restrictions]
            properties:
              agent: {type: string}
              restrictions:
                type: array
                items:
                  type: object
                  required: [caller, rps, until]
                  properties:
                    caller: {type: string}
                    rps: {type: number}
                    until: {type: string, format: date-time}
    Answer:
      description: The agent's answer, streamed as it comes.
      headers:
        Agent-Reach-Context-ID: {$ref: "#/components/headers/Text"}
        Agent-Reach-Message-ID: {$ref: "#/components/headers/Text"}
        Agent-Reach-Trace-ID: {$ref: "#/components/headers/Text"}
        Agent-Reach-Instance: {$ref: "#/components/headers/Text"}
        Agent-Reach-From: {$ref: "#/components/headers/IfAny", description: The agent that was chosen for a capability.}
        Agent-Reach-Session-ID: {$ref: "#/components/headers/IfAny"}
        Agent-Reach-Turn: {$ref: "#/components/headers/IfAny"}
        Agent-Reach-Replayed: {$ref: "#/components/headers/IfAny", description: "`true` for an answer that was kept."}
        Agent-Reach-Call-State: {$ref: "#/components/headers/IfAny", description: "`done`, under /v1/calls."}
        Agent-Reach-Suspicious: {$ref: "#/components/headers/IfAny", description: The result checks that the answer failed.}
      content: {"*/*": {}}
    Running:
      description: With Agent-Reach-Call-State, the call runs on and Location is where to poll. Without it, the agent's own 202.
      headers:
        Location: {$ref: "#/components/headers/IfAny"}
        Agent-Reach-Call-State: {$ref: "#/components/headers/IfAny"}
      content:
        application/json:
          schema:
            type: object
            properties: {state: {const: running}, message_id: {type: string}, location: {type: string}}
        "*/*": {}
    Refused:
      description: A sidecar's own error.
      headers:
        Agent-Reach-Error: {$ref: "#/components/headers/Text"}
        Agent-Reach-Delivered: {$ref: "#/components/headers/Text"}
        Retry-After: {$ref: "#/components/headers/IfAny"}
      content: {application/problem+json: {schema: {$ref: "#/components/schemas/Problem"}}}
    Failed:
      description: With Agent-Reach-Error, a sidecar's own error. Without it, the agent's answer.
      headers:
        Agent-Reach-Error: {$ref: "#/components/headers/IfAny"}
        Agent-Reach-Delivered: {$ref: "#/components/headers/IfAny"}
        Retry-After: {$ref: "#/components/headers/IfAny"}
      content:
        application/problem+json: {schema: {$ref: "#/components/schemas/Problem"}}
        "*/*": {}
    Reply:
      description: An envelope, with the call's status.
      content: {application/json: {schema: {$ref: "#/components/schemas/Reply"}}}
    OwnProfile:
      description: The profile in force, which is null until the agent has said what it offers.
      content:
        application/json:
          schema:
            type: object
            required: [profile, warnings]
            properties:
              profile: {oneOf: [$ref: "#/components/schemas/Profile", type: "null"]}
              warnings: {type: array, items: {type: string}}

  schemas:
    Intent: {type: string, enum: [plan, execute, validate, delegate]}
    State: {type: string, enum: [ready, degraded, unhealthy, draining]}
    Profile: {type: object, description: As config/profile.schema.json describes it.}
    Problem:
      type: object
      required: [code, status, detail, delivered]
      properties:
        code:
          type: string
          enum: [bad_request, message_expired, idempotency_key_required, signature_invalid, token_invalid,
            forbidden, delegation_invalid, parent_cancelled, context_stopped, chain_limit, agent_not_found,
            capability_not_found, not_found, intent_not_supported, already_executed, outcome_unknown,
            message_id_reused, plan_required, context_locked, ambiguous_capability, too_large,
            schema_violation, rate_limited, agent_failed, unavailable, overloaded,
            quota_exceeded, store_unavailable, timeout]
        status: {type: integer}
        title: {type: string}
        detail: {type: string, description: The cause and the remedy.}
        delivered: {type: string, enum: ["no", "yes", unknown], description: Whether the agent got the call.}
        retry_after: {type: integer, description: Seconds.}
    Agent:
      type: object
      required: [name, agent_id, namespace, state, profile, instances]
      properties:
        name: {type: string, description: "`<namespace>/<id>`."}
        agent_id: {type: string}
        namespace: {type: string}
        state: {$ref: "#/components/schemas/State", description: That of its healthiest instance.}
        profile: {$ref: "#/components/schemas/Profile"}
        instances: {type: array, items: {$ref: "#/components/schemas/Instance"}}
    Instance:
      type: object
      required: [instance_id, reach_addr, health_addr, state, weight, backlog, capabilities, last_resort]
      properties:
        instance_id: {type: string}
        reach_addr: {type: string, description: Its mesh port.}
        health_addr: {type: string, description: Its admin port.}
        state: {$ref: "#/components/schemas/State"}
        reason: {type: string, description: Why it is not ready.}
        weight: {type: integer}
        backlog: {type: integer}
        last_pause_ms: {type: integer}
        capabilities: {type: array, items: {type: string}}
        last_resort: {type: boolean, description: Its record has gone from etcd without a drain.}
        drained: {type: boolean, description: Its drain has ended.}
        ejected: {type: string, description: "Why it gets no calls for now, if it does not."}
        canary: {type: integer, description: The percentage that instances with this value share.}
        fingerprints: {type: object, additionalProperties: {type: string}}
        store_id: {type: string, description: Equal for replicas that share their idempotency records.}
    Turn:
      type: object
      required: [turn, message_id, context_id, instance, state, started_at, timeout_ms]
      properties:
        turn: {type: integer}
        message_id: {type: string}
        context_id: {type: string}
        capability: {type: [string, "null"]}
        intent: {oneOf: [$ref: "#/components/schemas/Intent", type: "null"]}
        instance: {type: string}
        state: {type: string, enum: [running, answered, not_delivered, interrupted]}
        status: {type: [integer, "null"]}
        started_at: {type: string, format: date-time}
        timeout_ms: {type: integer}
        duration_ms: {type: [integer, "null"]}
        method: {type: string, description: "In a replay only, as are those below."}
        target: {type: string}
        request: {$ref: "#/components/schemas/Message"}
        response: {oneOf: [$ref: "#/components/schemas/Message", type: "null"]}
    Message:
      type: object
      required: [headers]
      properties:
        headers: {type: array, items: {type: array, items: {type: string}}, description: "Pairs of name and value, with credentials masked."}
        payload: {type: string}
        truncated: {type: boolean}
    Address:
      type: object
      properties:
        agent_id: {type: string}
        namespace: {type: string}
        instance_id: {type: [string, "null"]}
        capability: {type: string}
        group: {type: string}
    EnvelopeSession:
      type: object
      properties:
        session_id: {type: string}
        turn: {type: integer}
        mode: {type: string, enum: [sync, async]}
        timeout_ms: {type: integer}
        callback: {type: string}
    Envelope:
      type: object
      description: A request needs `to` and `payload`.
      properties:
        protocol: {const: agent-reach}
        version: {type: string}
        type: {type: string, enum: [request, register, discover], default: request}
        message_id: {type: string}
        timestamp: {type: string, format: date-time}
        ttl_ms: {type: integer}
        intent: {$ref: "#/components/schemas/Intent"}
        context_id: {type: string}
        to: {$ref: "#/components/schemas/Address"}
        session: {$ref: "#/components/schemas/EnvelopeSession"}
        payload: {}
    Reply:
      type: object
      required: [protocol, version, type, timestamp, status, payload]
      properties:
        protocol: {const: agent-reach}
        version: {type: string}
        type: {type: string, enum: [response, reject]}
        timestamp: {type: string, format: date-time}
        status: {type: integer}
        message_id: {type: [string, "null"]}
        context_id: {type: string}
        from: {$ref: "#/components/schemas/Address"}
        to: {$ref: "#/components/schemas/Address"}
        session: {$ref: "#/components/schemas/EnvelopeSession"}
        location: {type: string}
        replayed: {type: boolean}
        suspicious: {type: array, items: {type: string}}
        payload: {description: "The agent's answer, or in a reject the problem."}
        payload_encoding: {const: base64}
    Examination:
      type: object
      required: [agent, instance, ok, checks]
      properties:
        agent: {type: string}
        instance: {type: string}
        ok: {type: boolean, description: No check failed.}
        checks:
          type: array
          items:
            type: object
            required: [check, status, detail]
            properties:
              check: {type: string}
              status: {type: string, enum: [ok, skip, warn, fail]}
              detail: {type: string}
              remedy: {type: string}
