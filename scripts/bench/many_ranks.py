"""One freeze of many simulated ranks on a real TCPStore: rank 0's time, and the bytes that are moved. Needs no GPU.

python scripts/bench/many_ranks.py      # a line of JSON for each number of ranks

This process is rank 0 and the store's host. The others are threads of a second process, each with its own connection.
All run the product's protocol, and nothing is tuned. No two ranks post the same, which is the costliest case.
"""

import argparse
import json
import multiprocessing
import os
import random
import resource
import statistics
import sys
import time
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from datetime import timedelta
from typing import Any

import msgspec
import torch.distributed as dist

from tuned_kernels.ops.norms.keys import Norm, NormConfig, NormForwardKey
from tuned_kernels.reporting.journal import Journal
from tuned_kernels.settings import Settings
from tuned_kernels.tuning.families import Platform
from tuned_kernels.tuning.foreign_choices import ForeignChoice, ForeignKernel
from tuned_kernels.tuning.freeze import ranks
from tuned_kernels.tuning.freeze.agreement import Agreement
from tuned_kernels.tuning.freeze.exchange import Outcome, Post
from tuned_kernels.tuning.signals import Signals
from tuned_kernels.tuning.table import Entry
from tuned_kernels.tuning.tuner import Tuner

OWN_KEYS, FOREIGN_KEYS = 16, 32
PLATFORM = Platform("a simulated card", "3.6.0", "0123456789abcdef")
TIMEOUT = timedelta(minutes=10)


class Metered:
    """A store that counts its requests, and the bytes of their names and values."""

    def __init__(self, store: dist.Store) -> None:
        self.store, self.requests, self.bytes = store, 0, 0
        self.ended: dict[str, float] = {}  # when the first request of each kind ended

    def __getattr__(self, name: str) -> Any:
        def request(*arguments: Any) -> Any:
            result = getattr(self.store, name)(*arguments)
            self.ended.setdefault(name, time.perf_counter())
            self.requests += 1
            self.bytes += size([*arguments, result])
            return result

        return request


class Rank(ranks.Membership):
    def __init__(self, rank: int, world_size: int, store: dist.Store) -> None:
        self._position, self._store = ranks.Position(rank, world_size), store
        self.register(dist.PrefixStore("tuned_kernels", store))
        self.post = post_of(rank)

    def store(self) -> dist.Store:
        return self._store

    def least_timeout_s(self) -> float:
        return TIMEOUT.total_seconds()

    def next_freeze(self) -> Any:
        self.metered = Metered(super().next_freeze())
        return self.metered

    def freeze(self) -> Outcome:
        tuner = Tuner(Settings(table="none", sync_timeout_s=120), Journal())
        agreement = Agreement(self, tuner, Signals())
        return agreement.confirm(agreement.choose(self.post, Outcome([])), [])


def size(value: Any) -> int:
    return sum(map(size, value)) if isinstance(value, list) else len(value) if isinstance(value, str | bytes) else 0


def post_of(rank: int) -> Post:
    draw, config = (
        random.Random(rank),
        NormConfig(warps=4, tile_rows=4, chunk=1024, chunks=1, programs_per_sm=0, stages=1),
    )
    keys = [NormForwardKey(Norm("rms", 128 * (1 + each), "bfloat16", "bfloat16")) for each in range(OWN_KEYS)]
    foreign = [
        ForeignChoice(
            ForeignKernel(f"library.ops.chunk.kernel_{each}", PLATFORM),
            (32, 128, 64, *["bfloat16"] * 8),
            f"BK: {draw.choice((32, 64))}, BV: 64, num_warps: 4, num_ctas: 1, num_stages: 3, maxnreg: None",
        )
        for each in range(FOREIGN_KEYS)
    ]
    return Post([Entry(PLATFORM, key, config) for key in keys], {}, foreign)


def other_ranks(world_size: int, port: int) -> tuple[set[bytes], int]:
    sys.setswitchinterval(1)  # or each waiting thread wakes every 5 ms to ask for the GIL
    store = dist.TCPStore("127.0.0.1", port, timeout=TIMEOUT)
    others = [Rank(rank, world_size, store) for rank in range(1, world_size)]
    with ThreadPoolExecutor(world_size) as threads:
        outcomes = set(map(msgspec.json.encode, threads.map(Rank.freeze, others)))
    return outcomes, sum(each.metered.bytes for each in others)


def wait_for_posts(store: dist.Store, others: Future[Any]) -> None:
    """So that rank 0's time is not that of one machine starting a thousand threads."""
    while not store.check(["tuned_kernels/0/freeze/1/keys/complete"]):
        if others.done():
            raise RuntimeError("the other ranks have given up") from others.exception()
        time.sleep(0.1)


def simulate(world_size: int, pool: ProcessPoolExecutor) -> dict[str, Any]:
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False, timeout=TIMEOUT)
    first, others = Rank(0, world_size, store), pool.submit(other_ranks, world_size, store.port)
    wait_for_posts(store, others)
    began = time.perf_counter()
    outcome = first.freeze()
    seconds = time.perf_counter() - began
    outcomes, their_bytes = others.result()
    return {
        "ranks": world_size,
        "published_s": round(first.metered.ended["compare_set"] - began, 3),
        "rank_0_s": round(seconds, 3),  # with its wait for the others to confirm and to take their copies
        "rank_0_requests": first.metered.requests,
        "rank_0_bytes": first.metered.bytes,
        "bytes": first.metered.bytes + their_bytes,
        "outcomes": len(outcomes | {msgspec.json.encode(outcome)}),
        "warnings": outcome.warnings,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--ranks", type=int, nargs="+", default=[128, 256, 512, 1024])
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    os.environ["RES_OPTIONS"] = "attempts:0"  # torch would ask the name server about each connection, for its log
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        for world_size in options.ranks:
            runs = [simulate(world_size, pool) for _ in range(options.repeats)]
            medians = {name: statistics.median(run[name] for run in runs) for name in ("published_s", "rank_0_s")}
            print(json.dumps(runs[0] | medians), flush=True)


if __name__ == "__main__":
    main()
