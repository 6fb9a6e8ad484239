"""`openai_client.py BASE_URL COUNT` streams that many answers at once, with the stock client."""

import sys
from concurrent.futures import ThreadPoolExecutor

from openai import OpenAI

client = OpenAI(base_url=sys.argv[1], api_key="none")


def ask(_):
    messages = [{"role": "user", "content": "hi"}]
    chunks = client.chat.completions.create(model="tiny", messages=messages, stream=True)
    return "".join(chunk.choices[0].delta.content for chunk in chunks)


count = int(sys.argv[2])
print(*ThreadPoolExecutor(count).map(ask, range(count)))
