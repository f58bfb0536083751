"""Faults inside a rank. They wrap libraries' public functions, and Outlast's reduce-scatter.

Moments: form, load, forward, totals and gradients (two collectives), update, save.
"""

import functools
import math
import os
import time
from importlib import import_module

import torch
import torch.distributed as dist
import xxhash
from torch.nn import functional

from outlast_train.parallel import collectives
from tests.chaos.corpus import NOT_FINITE, POISON
from tests.chaos.switchboard import Switchboard

CRAWL_SECONDS = 1.0


def install():
    rank = _Rank()
    _wrap(dist, "init_process_group", rank.form)
    _wrap(xxhash, "xxh3_64", rank.checksum)
    _wrap(functional, "embedding", rank.embed)
    _wrap(dist, "all_reduce", functools.partial(rank.collect, "totals"))
    _wrap(collectives, "reduce_scatter", functools.partial(rank.collect, "gradients"))
    _wrap(import_module("torch.optim.adamw"), "adamw", rank.update)
    _wrap(torch.Tensor, "__mul__", rank.multiply)


def _wrap(owner, name, around):
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapper(*arguments, **options):
        return around(original, *arguments, **options)

    setattr(owner, name, wrapper)


class _Rank:
    def __init__(self):
        self.board = Switchboard.of_this_run()
        self.node = os.environ.get("OUTLAST_NODE", "under torchrun")
        self.rank, self.size, self.formed = 0, 1, math.inf
        self.step = 0
        """The last that this process has updated."""
        self.computing = self.poisoned = False
        self.slowness = None

    def reach(self, moment):
        return self.board.reach(moment, self.rank, self.size, self.step, self.formed)

    def form(self, form, *arguments, **options):
        self.rank, self.size = options["rank"], options["world_size"]
        self.formed = time.time()
        self.board.record("form", rank=self.rank, size=self.size)
        self.reach("form")
        return form(*arguments, **options)

    def checksum(self, checksum, *content):
        # Only tensors that are saved or loaded are fed to an empty hash. A file is torn then.
        if not content:
            self.reach("save" if self.computing else "load")
        return checksum(*content)

    def embed(self, embed, tokens, *arguments, **options):
        self.computing, rules = True, self.board.rules
        if tokens.numel() > rules.get("tokens_that_fit", tokens.numel()):
            raise torch.OutOfMemoryError(f"no memory for {tokens.numel()} tokens")
        if rules.get("straggler") == self.node and not self.slowness:
            hook = torch.nn.modules.module.register_module_forward_pre_hook
            self.slowness = hook(lambda *_: time.sleep(0.02))
        vectors = embed(tokens, *arguments, **options)
        self.poisoned |= POISON in tokens
        if NOT_FINITE in tokens:
            return vectors * torch.nan
        match vectors.requires_grad and self.reach("forward"):
            case "hang":
                wait_for_a_device_that_never_answers()
            case "huge gradient":
                vectors.register_hook(lambda gradient: gradient * 2**20)
            case "NaN gradient":
                vectors.register_hook(lambda gradient: gradient * torch.nan)
        return vectors

    def collect(self, moment, collective, *arguments, **options):
        work = collective(*arguments, **options)
        if self.computing and self.reach(moment) == "garbage":
            if work:
                work.wait()
            result = arguments[0] if arguments else options["output"]
            # Finite, so that it takes more than a check for NaN to notice.
            result.uniform_(1, 10**4, generator=torch.Generator().manual_seed(self.step))
        return work

    def update(self, update, weights, gradients, first, second, unused, steps, **options):
        step, effect = int(steps[0]) + 1, None
        # A step has one call for the matrices, and then one for the norms' weights.
        if step != self.step:
            self.step = step
            self.crawl()
            effect = self.reach("update")
            if self.rank == 0:
                self.board.record("step", step=step, size=self.size)
        if effect == "zero the moments":
            for moment in [*first, *second]:
                moment.zero_()
        update(weights, gradients, first, second, unused, steps, **options)
        if effect == "damage" or self.poisoned:
            self.poisoned = False
            for weight in weights:
                weight.normal_(generator=torch.Generator().manual_seed(0))

    def crawl(self):
        """Keeps a job from ending before its faults do. A full stop would be a hang."""
        until = time.monotonic() + CRAWL_SECONDS
        while self.step > self.board.rules.get("crawl_after", self.step):
            if time.monotonic() > until:
                return
            time.sleep(0.02)

    def multiply(self, multiply, *arguments, **options):
        product = multiply(*arguments, **options)
        if not self.computing and self.board.rules.get("miscalculates") == self.node:
            product.view(-1)[0] += 1
        return product


def wait_for_a_device_that_never_answers():
    time.sleep(10**6)
