"""Embeds, reranks and answers behind one port. Give it the server's URL and a question:

python examples/application.py http://127.0.0.1:8000 "Where does the ferry leave from?"
"""

import sys

import numpy as np
from openai import OpenAI

PASSAGES = [
    "The museum opens at nine and is closed on Mondays.",
    "The ferry to the island leaves from pier 4.",
    "Ferry tickets cost twelve euros.",
    "The night train has no dining car.",
]

url, question = sys.argv[1:]
client = OpenAI(base_url=f"{url}/v1", api_key="KEY")

vectors = np.array(
    [item.embedding for item in client.embeddings.create(model="embed", input=[question, *PASSAGES]).data]
)
nearest = [PASSAGES[index] for index in np.argsort(-vectors[1:] @ vectors[0])[:3]]

ranked = client.post(
    "/rerank", cast_to=dict[str, list[dict[str, int]]], body={"query": question, "documents": nearest, "top_n": 1}
)
best = nearest[ranked["results"][0]["index"]]

reply = client.chat.completions.create(
    model="llm", messages=[{"role": "user", "content": f"{best}\n\n{question}"}], temperature=0, max_tokens=40
)
print(reply.choices[0].message.content)
