#!/bin/sh
# Make a repository of six commits in a new folder, and compare each with the one before.
#
#   sh examples/history/make_records.sh demo && cd demo && torchrig show history/*.json
set -eu
mkdir "$1"
cd "$1"
git init -q
mkdir benchmarks history
printf 'history\n__pycache__\n' >.gitignore
cat >benchmarks/bench_normalize.py <<'END'
import mylib, torch, torchrig

@torchrig.benchmark(torchrig.grid(n=[64, 512]))
def normalize(n):
    layer, x = mylib.Normalize(), torch.randn(n, 256)
    return lambda: layer(x)
END

# The arguments are a commit's title, the layer's set-up, and what its call begins with.
change() {
    cat >mylib.py <<END
"""$1."""
import torch

class Normalize:
    def __init__(self):
        $2

    def __call__(self, x):
        $3
        return x / x.norm(dim=1, keepdim=True)
END
    git add -A
    git -c user.name=example -c user.email=none commit -qm "$1"
}

# A slower commit exits with 1, and its record is wanted all the same.
record() {
    torchrig bench --against HEAD~1 --threads 1 --json "history/$(git rev-parse HEAD).json" || [ $? = 1 ]
}

table='self.table = torch.ones(1000, 1000)'
check='assert x.isfinite().all()'
change 'Add a layer' pass pass
change 'Describe the layer' pass pass && record
change 'Keep a table' "$table" pass && record
change 'Reword the description' "$table" pass && record
change 'Refuse NaNs' "$table" "$check" && record
change 'Shorten the description' "$table" "$check" && record
