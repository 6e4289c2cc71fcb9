"""Jobs for the tests of the process layer."""

import os
import signal
import sys

from torchrig._process.interpreter import run_job
from torchrig._process.serving import serve


def echo(link):
    while (message := link.receive()) is not None:
        link.send(message)


def fork_server(link):
    if serve(link):
        run_job(link)


def stop_in_mid_message(link):
    link.channel.post(b"x" * 1000)
    link.channel.socket.send(link.channel._posted[:500])
    os.kill(os.getpid(), signal.SIGSTOP)


def last_words(link):
    for number in range(1000):
        link.send(number)
    os.write(2, b"goodbye")
    os._exit(5)


def tell_surroundings(link):
    link.send((os.getppid(), os.environ.get("RANK"), os.environ.get("CUDA_VISIBLE_DEVICES")))
    echo(link)


def load_unless_forked(rank, link):
    if rank == 1 and "wave" in sys.modules:
        os._exit(3)
    link.send(None)
    tell_surroundings(link)
