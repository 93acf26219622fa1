"""Let a model call a Python function. The model's chat template must have a place for tools."""

import json

import qjax

MODEL = "Qwen/Qwen3-0.6B"
MAX_ROUNDS = 4
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "multiply",
            "description": "Multiply two numbers exactly.",
            "parameters": {
                "type": "object",
                "properties": {"a": {"type": "number"}, "b": {"type": "number"}},
                "required": ["a", "b"],
            },
        },
    }
]


def run(function: dict[str, str]) -> str:
    """A model can name any function and any arguments, so check both."""
    match function["name"], json.loads(function["arguments"]):
        case "multiply", {"a": int(a) | float(a), "b": int(b) | float(b)}:
            return str(a * b)
    return "Error: there is only multiply, which takes the numbers a and b."


messages = [{"role": "user", "content": "What is 3517 times 829?"}]
with qjax.load(MODEL, max_num_seqs=1) as llm:
    for _ in range(MAX_ROUNDS):
        out = llm.chat(messages, tools=TOOLS, chat_template_kwargs={"enable_thinking": False}, temperature=0)
        if not out.tool_calls:
            print(out.text)
            break
        messages.append({"role": "assistant", "content": out.text, "tool_calls": out.tool_calls})
        for call in out.tool_calls:
            result = run(call["function"])
            print(f"{call['function']['name']}({call['function']['arguments']}) = {result}")
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})
