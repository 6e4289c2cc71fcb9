"""Jobs for the tests of the process layer."""

import os
import signal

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
