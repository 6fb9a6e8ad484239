# A server with OpenAI's API, such as vLLM, SGLang, llama.cpp or Ollama.
capabilities:
  - name: generate
    path: /v1/chat/completions
    # One capability, so that they share the slots.
    other_paths: [/v1/completions, /v1/embeddings, /v1/responses]
    # 15 minutes in place of 60 s. The openai client answers a time-out with two more tries.
    long_running: true
    # As many as the server runs in one batch: vLLM's --max-num-seqs, llama.cpp's --parallel.
    # The rest wait in the mesh, for whichever replica is free first.
    concurrency: {max: 8, queue: 32}
  - name: models
    path: /v1/models/*
    effect: read
