"""The stock openai client, with the sidecar as its base URL."""

import os

from openai import OpenAI

sidecar = os.environ.get("AGENT_REACH_URL", "http://127.0.0.1:8910")
client = OpenAI(base_url=f"{sidecar}/agents/model/v1", api_key=os.environ.get("MODEL_KEY", "none"))

model = client.models.list().data[0].id
question = "Say hello."
answer = client.chat.completions.create(
    model=model, messages=[{"role": "user", "content": question}]
)
print(answer.choices[0].message.content)
