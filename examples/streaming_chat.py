"""Hold a conversation, and print each answer as it is made. Later turns reuse the cache of earlier ones."""

import qjax

QUESTIONS = ["Why is the sky blue?", "Say that again in one sentence."]

messages = []
with qjax.load("HuggingFaceTB/SmolLM2-135M-Instruct") as llm:
    for question in QUESTIONS:
        print(f"> {question}")
        messages.append({"role": "user", "content": question})
        answer = ""
        for piece in llm.stream(messages, max_tokens=64, temperature=0.3, seed=0):
            print(piece.text, end="", flush=True)
            answer += piece.text
        print("\n")
        messages.append({"role": "assistant", "content": answer})
