"""Answer many questions in one call. The engine batches them, and computes their shared system prompt once."""

import qjax

COUNTRIES = ["France", "Japan", "Kenya", "Peru", "Canada", "Norway", "Egypt", "India"]
SYSTEM = (
    "You are the reference desk of a public library. Visitors ask you about the countries of the world, their cities, "
    "their rivers and their history. They are in a hurry, so answer each question in one short sentence, without a "
    "greeting and without anything that they did not ask for. If you are not sure of the answer, say so."
)

chats = [
    [{"role": "system", "content": SYSTEM}, {"role": "user", "content": f"What is the capital of {country}?"}]
    for country in COUNTRIES
]
with qjax.load("HuggingFaceTB/SmolLM2-135M-Instruct") as llm:
    answers = llm.chat(chats, max_tokens=24, temperature=0)

for country, answer in zip(COUNTRIES, answers, strict=True):
    print(f"{country}: {answer.text}")
