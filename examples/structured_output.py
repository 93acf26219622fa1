"""Get an answer that follows a JSON schema."""

import json

import qjax

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 30},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "city": {"enum": ["Lisbon", "Nairobi", "Osaka"]},
    },
    "required": ["name", "age", "city"],
    "additionalProperties": False,
}
# The schema only limits the tokens. It is the message that tells the model what to write.
QUESTION = "Give the name, age and city as JSON: Amara is 34 and lives in Nairobi."

with qjax.load(MODEL, max_num_seqs=1) as llm:
    out = llm.chat([{"role": "user", "content": QUESTION}], response_format=SCHEMA)
if out.finish_reason != "stop":
    raise SystemExit(f"The answer was cut short: {out.text}")
person = json.loads(out.text)
print(person)
