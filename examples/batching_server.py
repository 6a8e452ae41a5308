"""An async web front end, and model workers that take its requests in batches.

    uvicorn --app-dir examples batching_server:app
    python examples/batching_server.py    # a worker; start as many as you like
    head -c 784 /dev/urandom | curl --data-binary @- localhost:8000/classify

Kill a worker at any time, even with kill -9. Another one answers the requests that it had.
"""

import asyncio
import uuid
from contextlib import asynccontextmanager

import numpy as np
from fastapi import FastAPI, HTTPException, Request

import tensorlib as tl

PIXELS = 28 * 28
WEIGHTS = np.random.default_rng(0).normal(size=(PIXELS, 10))

store = tl.connect(start=True)
requests = store.channel("classify/requests", depth=256)
replies = store.channel("classify/replies", depth=256)
waiting: dict[str, asyncio.Future[tl.Value]] = {}  # this process's open requests, by id


def model(images):
    """Stands in for a network, which is faster for each image when it is given many."""
    return images / 255 @ WEIGHTS


def work():
    with requests.subscribe("models") as jobs:
        while True:
            # The batch counts as done only when the block ends, after its replies are sent.
            with jobs.claim_many(16, wait=0.005) as batch:
                for job, scores in zip(batch, model(np.stack(batch)), strict=True):
                    replies.send(scores, metadata={"id": job.metadata["id"], "batch": len(batch)})


async def hand_out(subscription):
    async for reply in subscription:
        # A reply may be for another front end, or come twice if a worker died after sending it.
        future = waiting.get(reply.metadata["id"])
        if future and not future.done():
            future.set_result(reply)


@asynccontextmanager
async def lifespan(app):
    requests.subscribe("models").close()  # it stays, and keeps requests while there is no worker
    with replies.subscribe() as subscription:
        task = asyncio.create_task(hand_out(subscription))
        yield
        task.cancel()


app = FastAPI(lifespan=lifespan)


@app.post("/classify")
async def classify(request: Request):
    image = np.frombuffer(await request.body(), np.uint8)
    if image.size != PIXELS:
        raise HTTPException(422, f"the body must be {PIXELS} bytes, one for each pixel")
    key = uuid.uuid4().hex
    waiting[key] = asyncio.get_running_loop().create_future()
    try:
        async with asyncio.timeout(60):
            await requests.send_async(image, metadata={"id": key})
            reply = await waiting[key]
    except TimeoutError:
        raise HTTPException(504, "no model worker answered in time") from None
    finally:
        del waiting[key]
    return {"scores": reply.tolist(), "batch": reply.metadata["batch"]}


if __name__ == "__main__":
    work()
