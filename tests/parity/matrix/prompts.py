"""What every model of the matrix is asked. The small ones were trained on Python's language reference."""

TEXTS = [
    "The “with” statement is used to",
    "If the exception is not handled,",
    "A class definition defines a class object. When",
    "Return a copy of the string with 2 or more",
]
CHATS = [
    [{"role": "user", "content": question}]
    for question in (
        "Explain what a class is.",
        "Why is the sky blue?",
        "Write a story about a robot.",
        "How do I sort 12 lists?",
    )
]
