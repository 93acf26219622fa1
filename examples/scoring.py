"""Rank sentences by how likely the model finds them, and show the token that surprises it most in each."""

import qjax

SENTENCES = [
    "The cat sat on the mat.",
    "The cat sat on the theorem.",
    "Mat the on sat cat the.",
]

with qjax.load("HuggingFaceTB/SmolLM2-135M-Instruct") as llm:
    scores = dict(zip(SENTENCES, llm.score(SENTENCES), strict=True))
    for sentence, score in sorted(scores.items(), key=lambda item: item[1].perplexity):
        # Entry i is for token i + 1, since nothing predicts the first.
        surprise = llm.tokenizer.decode([score.token_ids[score.logprobs.argmin() + 1]])
        print(f"{score.perplexity:10.1f}  {sentence}  (least likely: {surprise!r})")
