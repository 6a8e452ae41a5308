"""One copy of a dataset of paths, tokens and labels for all DataLoader workers.

It trains a classifier that tells which package of Python's own library a piece of code is from.

    pip install torch
    python examples/dataloader.py [fork|spawn|forkserver]
"""

import pickle
import re
import sys
import sysconfig
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

import tensorlib as tl

LIBRARY = Path(sysconfig.get_path("stdlib"))
PACKAGES = ["asyncio", "email", "http", "logging", "multiprocessing", "xml"]
VOCABULARY, LONGEST, PADDING = 1 << 15, 128, 0


def tokenize(text):
    words = re.findall(r"\w+", text)[:LONGEST]
    return np.array([1 + zlib.crc32(word.encode()) % (VOCABULARY - 1) for word in words], np.int32)


def read_dataset():
    """One row for each paragraph. The lists go when this returns, and only the columns stay."""
    paths, tokens, labels = [], [], []
    for label, package in enumerate(PACKAGES):
        for file in sorted((LIBRARY / package).rglob("*.py")):
            for paragraph in file.read_text("utf-8").split("\n\n"):
                if len(row := tokenize(paragraph)) >= 5:
                    paths.append(str(file.relative_to(LIBRARY)))
                    tokens.append(row)
                    labels.append(label)
    return {"path": tl.column(paths), "tokens": tl.column(tokens), "label": np.array(labels)}


def collate(rows):
    """Runs in a worker. Each row's tokens are a view of shared memory until they are padded."""
    tokens = [torch.tensor(row["tokens"]) for row in rows]
    padded = pad_sequence(tokens, batch_first=True, padding_value=PADDING)
    return [row["path"] for row in rows], padded, torch.tensor([row["label"] for row in rows])


def main(start_method="spawn"):
    torch.manual_seed(0)
    torch.set_num_threads(1)  # the model is tiny, so the workers get the cores
    with tl.temporary_store() as store:
        data = store.share(read_dataset(), kind=tl.Bundle)
        dataset: Any = data.rows  # any sequence will do, though torch's types ask for a Dataset
        size = len(pickle.dumps(dataset))
        print(f"{len(dataset)} rows in {data.nbytes >> 10} KiB reach a worker as {size} bytes")
        loader = DataLoader(
            dataset,
            batch_size=128,
            shuffle=True,
            collate_fn=collate,
            num_workers=2,
            persistent_workers=True,
            multiprocessing_context=start_method,
        )
        model = torch.nn.EmbeddingBag(VOCABULARY, len(PACKAGES), padding_idx=PADDING)
        torch.nn.init.zeros_(model.weight)
        optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
        for epoch in (1, 2):
            seen, wrong = 0, []
            for paths, tokens, labels in loader:
                scores = model(tokens)
                optimizer.zero_grad()
                torch.nn.functional.cross_entropy(scores, labels).backward()
                optimizer.step()
                seen += len(paths)
                wrong += [paths[i] for i in (scores.argmax(1) != labels).nonzero()]
            hardest = max(sorted(set(wrong)), key=wrong.count)
            print(f"epoch {epoch}: {len(wrong)} of {seen} wrong, most of all in {hardest}")


if __name__ == "__main__":
    main(*sys.argv[1:])
