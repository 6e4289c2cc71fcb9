"""Run tests of PyTorch code in warm, disposable processes.

PYTEST_DONT_REWRITE: the `torchrig` command imports this package before pytest starts.
"""

__version__ = "0.1.0"
