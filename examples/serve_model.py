"""One copy of a language model for any number of web workers.

    pip install torch transformers
    uvicorn --app-dir examples serve_model:app --workers 4
    curl 'localhost:8000/next?text=The+capital+of+France+is'

To swap in a fine-tuned model while it serves, from its name or folder:

    python examples/serve_model.py ./fine-tuned

The workers unpickle the model, so they trust everyone who can write to the store.
"""

import os
import sys
from functools import lru_cache

import torch
from fastapi import FastAPI, Query
from transformers import AutoModelForCausalLM, AutoTokenizer

import tensorlib as tl

MODEL = os.environ.get("MODEL", "distilbert/distilgpt2")
NAME = "models/next-token"


def load(source=MODEL):
    return tl.pickled(AutoModelForCausalLM.from_pretrained(source))


store = tl.connect(start=True)
if __name__ == "__main__":
    print("published version", store.put(NAME, load(*sys.argv[1:2])).version)
    sys.exit()

tokenizer = AutoTokenizer.from_pretrained(MODEL)
stored = store.get_or_put(NAME, load, kind=tl.Pickled)  # one worker loads; the others wait for it
model_of = lru_cache(maxsize=1)(tl.Pickled.unpickle)  # once for each version
app = FastAPI()


@app.get("/next")
def next_token(text: str = Query(min_length=1, max_length=200)):
    global stored
    # A request under way keeps its own version, whatever is put meanwhile.
    stored = mine = stored.latest()
    model = model_of(mine)
    with torch.inference_mode():
        logits = model(torch.tensor([tokenizer.encode(text)])).logits[0, -1]
    best = logits.topk(3)
    return {
        "tokens": [tokenizer.decode(token) for token in best.indices.tolist()],
        "logits": best.values.tolist(),
        "version": mine.version,
        "worker": os.getpid(),
    }
