"""Each way to stream values behind the same two calls, used in its fastest way.

A stream is made before its processes fork. Each of them then asks it for `sender()`, a function
that takes a value, or for `receiver()`, a function that gives an array or a dict of them.
"""

import ctypes
import multiprocessing
import os
from functools import partial
from pathlib import Path

import numpy as np

from .systems import System

DEPTH = 8


class Stream(System):
    def __init__(self, store, example):
        super().__init__()
        self.store, self.example = store, example
        self.name = os.path.basename(self.folder)


class Channel(Stream):
    def __init__(self, store, example):
        super().__init__(store, example)
        self.channel = store.channel(self.name, depth=DEPTH)
        self.callback(self.channel.delete)

    def sender(self):
        return self.channel.send

    def receiver(self):
        receive = self.channel.subscribe().receive
        return lambda: receive().numpy()


class Loans(Channel):
    """Only the last element is written."""

    def sender(self):
        def send(array):
            with self.channel.loan(array.shape, array.dtype) as tensor:
                tensor.numpy().flat[-1] = array.item(-1)

        return send


class Queue(Stream):
    def __init__(self, store, example):
        super().__init__(store, example)
        self.queue = store.queue(self.name, maxsize=DEPTH)
        self.callback(self.queue.delete)

    def sender(self):
        return self.queue.put

    def receiver(self):
        return lambda: self.queue.get().numpy()


class MultiprocessingQueue(Stream):
    def __init__(self, store, example):
        super().__init__(store, example)
        self.queue = multiprocessing.get_context("fork").Queue(DEPTH)

    def sender(self):
        return self.queue.put

    def receiver(self):
        return self.queue.get


# The rest carry bare bytes, so both of their ends know the shape beforehand.


class Pipe(Stream):
    def __init__(self, store, example):
        super().__init__(store, example)
        self.out, self.into = os.pipe()
        self.callback(os.close, self.out)
        self.callback(os.close, self.into)

    def sender(self):
        return partial(os.write, self.into)  # which blocks until all is written

    def receiver(self):
        fd, shape, size = self.out, self.example.shape, self.example.nbytes

        def receive():
            array = np.empty(shape, np.uint8)
            done = os.readv(fd, [array])
            while done < size:
                done += os.readv(fd, [array.reshape(-1)[done:]])
            return array

        return receive


class Zmq(Stream):
    """Copying is quicker for small messages, and pyzmq's own threshold says which those are."""

    def sender(self):
        import zmq

        socket = zmq.Context().socket(zmq.PUSH)
        if is_large := self.example.nbytes >= zmq.COPY_THRESHOLD:
            socket.sndhwm = DEPTH
        socket.bind(f"ipc://{self.folder}/socket")
        return partial(socket.send, copy=not is_large)

    def receiver(self):
        import zmq

        socket, shape = zmq.Context().socket(zmq.PULL), self.example.shape
        if is_large := self.example.nbytes >= zmq.COPY_THRESHOLD:
            socket.rcvhwm = DEPTH
        socket.connect(f"ipc://{self.folder}/socket")
        return lambda: np.ndarray(shape, np.uint8, socket.recv(0, not is_large))


class Iceoryx(Stream):
    def __init__(self, store, example, sleeps):
        super().__init__(store, example)
        self.sleeps = sleeps
        self.buffer_at = (ctypes.c_uint8 * example.nbytes).from_address
        # Its segments go into /dev/shm whatever its root is, and one of them outlives its nodes.
        self.callback(lambda: [path.unlink() for path in Path("/dev/shm").glob(f"{self.name}_*")])

    def services(self):
        import iceoryx2 as iox

        iox.set_log_level(iox.LogLevel.Error)
        config = iox.config.default()
        config.global_cfg.root_path = iox.Path.new(self.folder)
        config.global_cfg.prefix = iox.FileName.new(f"{self.name}_")
        builder = iox.NodeBuilder.new().signal_handling_mode(iox.SignalHandlingMode.Disabled)
        self.node = builder.config(config).create(iox.ServiceType.Ipc)
        named = partial(self.node.service_builder, iox.ServiceName.new("stream"))
        messages = named().publish_subscribe(iox.Slice[ctypes.c_uint8]).max_subscribers(1)
        messages = messages.subscriber_max_buffer_size(DEPTH).enable_safe_overflow(False)
        return messages.open_or_create(), named().event().open_or_create()

    def sender(self):
        messages, events = self.services()
        size, buffer_at = self.example.nbytes, self.buffer_at
        shape = self.example.shape
        loan = messages.publisher_builder().initial_max_slice_len(size).create().loan_slice_uninit
        notify = events.notifier_builder().create().notify if self.sleeps else None

        def send(array):
            sample = loan(size)
            np.ndarray(shape, np.uint8, buffer_at(sample.payload_ptr))[...] = array
            sample.assume_init().send()
            if notify:
                notify()

        return send

    def receiver(self):
        messages, events = self.services()
        shape, buffer_at = self.example.shape, self.buffer_at
        take, sample = messages.subscriber_builder().create().receive, None
        wait = events.listener_builder().create().blocking_wait_all if self.sleeps else None

        def receive():
            nonlocal sample  # an array is valid only until the next call lets go of this
            while (sample := take()) is None:
                if wait:
                    wait()
            return np.ndarray(shape, np.uint8, buffer_at(sample.payload_ptr))

        return receive


STREAMS = {
    "channel": Channel,
    "loans": Loans,
    "iceoryx2 polling": partial(Iceoryx, sleeps=False),
    "iceoryx2 sleeping": partial(Iceoryx, sleeps=True),
    "pyzmq": Zmq,
    "pipe": Pipe,
    "`multiprocessing.Queue`": MultiprocessingQueue,
    "tensorlib's queue": Queue,
}
