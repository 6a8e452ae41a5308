"""One copy of a language model for any number of web workers.

    pip install torch transformers
    uvicorn --app-dir examples serve_model:app --workers 4
    curl 'localhost:8000/next?text=The+capital+of+France+is'

To swap in other weights while it serves, from a model's name or folder:

    python examples/serve_model.py ./fine-tuned
"""

import os
import sys
import threading
from functools import lru_cache

import torch
from fastapi import FastAPI, Query
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
)

import tensorlib as tl

MODEL = os.environ.get("MODEL", "distilbert/distilgpt2")
NAME = "models/next-token"


def read_weights(source=MODEL):
    return AutoModelForCausalLM.from_pretrained(source).state_dict()


@lru_cache(maxsize=1)
def model_over(weights):
    """A model whose parameters are the shared weights themselves.

    from_pretrained also makes the buffers that no state dict has, such as position tables.
    """
    model, report = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].from_pretrained(
        None, config=config, state_dict=weights.torch(copy=False), output_loading_info=True
    )
    if report["missing_keys"]:  # they would be random
        raise ValueError(f"the stored weights lack {sorted(report['missing_keys'])}")
    return model


store = tl.connect(start=True)
if __name__ == "__main__":
    print("published version", store.put(NAME, read_weights(*sys.argv[1:2])).version)
    sys.exit()

config = AutoConfig.from_pretrained(MODEL)
tokenizer = AutoTokenizer.from_pretrained(MODEL)
weights = store.get_or_put(NAME, read_weights)  # one worker loads; the others wait for it
building = threading.Lock()  # from_pretrained changes global settings while it runs
app = FastAPI()


@app.get("/next")
def next_token(text: str = Query(min_length=1, max_length=200)):
    global weights
    # A request under way keeps its own version, whatever is put meanwhile.
    weights = mine = weights.latest()
    with building:
        model = model_over(mine)
    with torch.inference_mode():
        logits = model(torch.tensor([tokenizer.encode(text)])).logits[0, -1]
    best = logits.topk(3)
    return {
        "tokens": [tokenizer.decode(token) for token in best.indices.tolist()],
        "logits": best.values.tolist(),
        "version": mine.version,
        "worker": os.getpid(),
    }
