"""Readings of torch, the devices and the machine, taken from inside a process."""
