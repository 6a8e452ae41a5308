"""One copy of a dataset for all DataLoader workers, however they are started.

pip install torch
python examples/dataloader.py [fork|spawn|forkserver]
"""

import pickle
import sys

import numpy as np
from torch.utils.data import DataLoader, Dataset

import tensorlib as tl


class Images(Dataset):
    def __init__(self, data):
        self.images, self.labels = data["images"], data["labels"]

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return self.images[index].torch(), self.labels[index].item()


def make_data(count=10_000):
    """Stands in for reading a dataset. Each image is filled with its label."""
    labels = np.arange(count) % 10
    images = np.empty((count, 3, 64, 64), np.uint8)
    images[:] = labels[:, None, None, None]
    return {"images": images, "labels": labels}


def main(start_method="spawn"):
    with tl.temporary_store() as store:
        dataset = Images(store.share(make_data()))
        size = len(pickle.dumps(dataset))
        print(f"{dataset.images.nbytes >> 20} MiB of images reach each worker as {size} bytes")
        loader = DataLoader(
            dataset, 100, shuffle=True, num_workers=2, multiprocessing_context=start_method
        )
        right = sum(int((images[:, -1, -1, -1] == labels).sum()) for images, labels in loader)
        print(f"{right} of {len(dataset)} images match their labels")


if __name__ == "__main__":
    main(*sys.argv[1:])
