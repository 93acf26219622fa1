"""Stream an answer from `qjax serve` with the `openai` package.

qjax serve HuggingFaceTB/SmolLM2-135M-Instruct
python examples/server_client.py [URL]
"""

import os
import sys

from openai import OpenAI

url = sys.argv[1] if len(sys.argv) > 1 else "http://127.0.0.1:8000"
client = OpenAI(base_url=f"{url}/v1", api_key=os.environ.get("QJAX_API_KEY", "none"))
stream = client.chat.completions.create(
    model=client.models.list().data[0].id,
    messages=[{"role": "user", "content": "Name three rivers."}],
    max_completion_tokens=48,
    temperature=0,
    stream=True,
    stream_options={"include_usage": True},
)
for chunk in stream:
    if chunk.usage:
        print(f"\n({chunk.usage.completion_tokens} tokens)")
    else:
        print(chunk.choices[0].delta.content or "", end="", flush=True)
