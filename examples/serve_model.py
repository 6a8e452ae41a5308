"""One copy of a language model for any number of web workers.

    pip install torch transformers
    uvicorn --app-dir examples serve_model:app --workers 4
    curl 'localhost:8000/next?text=The+capital+of+France+is'

To swap in other weights while it serves, from a model's name or folder:

    python examples/serve_model.py ./fine-tuned
"""

import os
import sys
from functools import lru_cache

import torch
from fastapi import FastAPI, Query
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import tensorlib as tl

MODEL = os.environ.get("MODEL", "distilbert/distilgpt2")
NAME = "models/next-token"


def read_weights(source=MODEL):
    return AutoModelForCausalLM.from_pretrained(source).state_dict()


@lru_cache(maxsize=1)
def model_over(weights):
    """A model whose parameters are the shared weights themselves."""
    with torch.device("meta"):  # allocates nothing
        model = AutoModelForCausalLM.from_config(config)
    model.load_state_dict(weights.torch(copy=False), assign=True)
    return model.eval()


store = tl.connect(start=True)
if __name__ == "__main__":
    print("published version", store.put(NAME, read_weights(*sys.argv[1:2])).version)
    sys.exit()

config = AutoConfig.from_pretrained(MODEL)
tokenizer = AutoTokenizer.from_pretrained(MODEL)
weights = store.get_or_put(NAME, read_weights)  # one worker loads; the others wait for it
app = FastAPI()


@app.get("/next")
def next_token(text: str = Query(min_length=1, max_length=200)):
    global weights
    # A request under way keeps its own version, whatever is put meanwhile.
    weights = mine = weights.latest()
    with torch.inference_mode():
        logits = model_over(mine)(torch.tensor([tokenizer.encode(text)])).logits[0, -1]
    best = logits.topk(3)
    return {
        "tokens": [tokenizer.decode(token) for token in best.indices.tolist()],
        "logits": best.values.tolist(),
        "version": mine.version,
        "worker": os.getpid(),
    }
