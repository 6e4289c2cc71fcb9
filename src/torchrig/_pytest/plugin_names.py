"""The names of the plugins that tell a pytest process what it is."""

CHILD = "torchrig-child"
HEAD_START = "torchrig-head-start"
WATCHER = "torchrig-watcher"
REPLAY = "torchrig-replay"
