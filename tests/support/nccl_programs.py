"""Seeded programs of NCCL's calls for three ranks: healthy ones, and ones with one call wrong.

Each rank makes its own part of one list of steps, in that list's order, so a healthy program
cannot deadlock. Each has one delay that is longer than a deadlock takes to be claimed.
"""

import re
from collections import Counter
from random import Random

RANKS = 3
SECONDS_TO_TIME_OUT = 15
HEADER = f"""
import hashlib, torch, torch.distributed as dist
pytestmark = pytest.mark.rig(ranks={RANKS}, backend=BACKEND)
def x(size=4): return torch.empty(size, device="cuda")
def spin(seconds): torch.cuda._sleep(int(seconds * 1e9))
def compute(seconds):
    started = time.perf_counter()
    hashlib.pbkdf2_hmac("sha1", b"", b"", 20_000)
    hashlib.pbkdf2_hmac("sha1", b"", b"", int(20_000 * seconds / (time.perf_counter() - started)))
def batch(to, source):
    return dist.batch_isend_irecv([dist.P2POp(dist.isend, x(), to), dist.P2POp(dist.irecv, x(), source)])
def coalesced(group):
    with dist._coalescing_manager(group, torch.device("cuda", dist.get_rank())):
        for size in (2, 3): dist.broadcast(x(size), dist.get_global_rank(group, 0), group)
"""
GROUPS = {"dist.group.WORLD": (0, 1, 2), "left": (0, 1), "right": (1, 2)}
COLLECTIVES = (
    "dist.all_reduce(x(), group={group})",
    "works.append(dist.all_reduce(x(), group={group}, async_op=True))",
    "dist.broadcast(x(), {root}, group={group})",
    "dist.reduce(x(), {root}, group={group})",
    "dist.all_gather([x() for _ in range({size})], x(), group={group})",
    "dist.reduce_scatter(x(), [x() for _ in range({size})], group={group})",
    "coalesced({group})",
)
WAITS = ("x(1).item()", "torch.cuda.synchronize()", "while works: works.pop().wait()")
LONG_DELAYS = ("spin(3.2)", "spin(3.2); x(1).item()", "time.sleep(3.2)", "compute(3.2)")


def _calls(draw):
    """Return one step's line for each rank that takes part."""
    kind = draw.choice(["collective", "collective", "pair", "pair", "batch"])
    if kind == "collective":
        group, members = draw.choice(list(GROUPS.items()))
        line = draw.choice(COLLECTIVES)
        line = line.format(group=group, root=draw.choice(members), size=len(members))
        return dict.fromkeys(members, line)
    if kind == "pair":
        sender, receiver = draw.sample(range(RANKS), 2)
        forms = ("dist.{}(x(), {})", "works.append(dist.i{}(x(), {}))")
        return {
            sender: draw.choice(forms).format("send", receiver),
            receiver: draw.choice(forms).format("recv", sender),
        }
    step = draw.choice([1, 2])
    return {n: f"works += batch({(n + step) % RANKS}, {(n - step) % RANKS})" for n in range(RANKS)}


def _break(draw, calls):
    step = draw.choice(calls)
    rank = draw.choice(sorted(step))
    others = ["pass", "dist.all_reduce(x(5))", f"dist.recv(x(), {(rank + 1) % RANKS})"]
    is_a_receive = "recv" in step[rank]
    step[rank] = draw.choice(others[:2] if is_a_receive else others)


def program(seed, *, is_broken):
    draw = Random(seed)
    calls = [_calls(draw) for _ in range(draw.randint(4, 12))]
    if is_broken:
        _break(draw, calls)
    steps = list(calls)
    short = [f"{how}({draw.uniform(0, 0.3):.2f})" for how in ("spin", "spin", "time.sleep")]
    long = [] if is_broken else [draw.choice(LONG_DELAYS)]
    for line in (*short, *draw.choices(WAITS, k=5), *long):
        steps.insert(draw.randint(0, len(steps)), {draw.randrange(RANKS): line})
    lines = [f"def test_{seed}():", "    works = []"]
    lines.append("    left, right = dist.new_group([0, 1]), dist.new_group([1, 2])")
    for rank in range(RANKS):
        lines += [f"    if dist.get_rank() == {rank}:", "        pass"]
        lines += [f"        {step[rank]}" for step in steps if rank in step]
    return "\n".join(lines)


def _fate(run, name):
    test = run.tests[name]
    if test["outcome"] == "passed":
        return "passed"
    failure = run.failure(name)
    if failure["message"].startswith("deadlock"):
        return "a deadlock"
    places = re.findall(r"^rank \d: (?!not heard)", failure["details"], re.MULTILINE)
    if test["outcome"] == "timeout" and len(places) == RANKS:
        return "a timeout that names the ranks"
    return f"{name}: {failure['message']}"


def fates(project, seeds, *, is_broken):
    """Run the programs, and count what became of them."""
    backend = repr(["auto", "nccl"][seeds[0] // len(seeds) % 2])
    programs = (program(seed, is_broken=is_broken) for seed in seeds)
    project.tests("\n".join([HEADER.replace("BACKEND", backend), *programs]))
    project.env["STANDIN_DEVICES"] = str(RANKS)
    run = project.rig(f"--timeout={SECONDS_TO_TIME_OUT if is_broken else 120}")
    return Counter(_fate(run, f"test_{seed}") for seed in seeds)
