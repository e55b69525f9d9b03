"""Fits and measures each route for `speed_up`."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from bidroute._utils.batches import Batches, Forward
from bidroute._utils.probes import copy_sharing
from bidroute._utils.progress import say
from bidroute.conversion import ROUTES, route_experts
from bidroute.judging import Row
from bidroute.pricing import set_compute
from bidroute.pricing.calibration import find_dial
from bidroute.pricing.dial import dial_of
from bidroute.routes.exchange import equate
from bidroute.routes.mlp.route import NothingToConvert
from bidroute.routes.mlp.stacked import unfuse
from bidroute.routes.route import Task
from bidroute.routes.saved import load, rebuild
from bidroute.routes.tokens.layer import TokenAuction
from bidroute.routes.tokens.route import add_auctions, fit_auctions, floor_of
from bidroute.search.answers import answers, with_padding
from bidroute.search.bench import Bench, Trial, resolved
from bidroute.search.budgets import search
from bidroute.search.measures import OF_ODDS
from bidroute.search.plan import Clock, Workload
from bidroute.search.screen import screen

_WORTHWHILE = 1.1
# What would be a good outcome, at which a route must save time to be tried at all.
_HOPEFUL = 0.3
# The share of the time left that a fit may take, so that there is enough to judge it and go on.
_FIT_TIME = 0.33
_SHORT = 64  # items in a sample
# A metric that gains this much from less compute is one where lower is better.
_IMPLAUSIBLE_GAIN = 0.1


class Attempt:
    """One call of `speed_up`. Each route is undone once it is measured, and the best put back."""

    def __init__(
        self,
        model: nn.Module,
        data: Batches,
        trial: Trial,
        max_loss: float,
        clock: Clock,
        routes: Sequence[str],
    ) -> None:
        self.model, self.max_loss, self.clock, self.routes = model, max_loss, clock, routes
        self.reasons: dict[str, str] = {}  # why a route has no rows
        self.states: dict[str, dict[str, Tensor]] = {}
        stock, sample = copy_sharing(model), data.sample(3)
        with torch.no_grad():
            self.workload = Workload.of(stock, trial.forward, sample)
            if trial.metric is None:
                kind = resolved(trial.kind, stock, trial.forward(stock, sample[0]))
                trial = trial._replace(kind=kind)
            self.data, held = data.holding_out(
                self.workload.held_out(len(data), clock.limit, trial.kind)
            )
            self.say(f"Running the stock model on {len(held)} held-out batches")
            self.bench = Bench(stock, held, trial, hopeless=2 * max_loss)
        self.trial = trial._replace(forward=clock.watching(trial.forward))
        self.bench.trial = self.trial

    def run(self) -> None:
        """Try the routes, the quickest to fit first."""
        routes, stock = self.routes, self.bench.table.rows[0]
        if self.bench.resolution > self.max_loss or stock.loss + stock.allowance > self.max_loss:
            return
        auctions: list[TokenAuction] = []
        if {"tokens", "both"} & {*routes}:
            with ExitStack() as undo, self.trying("tokens"):
                auctions = self.tokens(undo)
        if "experts" in routes or ("both" in routes and self.best("tokens")):
            with ExitStack() as undo, self.trying("experts"):
                self.experts(undo)
                if "both" in routes:
                    self.both(auctions, undo)

    def tokens(self, undo: ExitStack) -> list[TokenAuction]:
        task, steps, names = self.prepare("tokens", 0.5, undo)
        stacks = add_auctions(task, names, self.trial.mask, undo)
        auctions = [layer for stack in stacks.values() for layer in stack]
        floor = floor_of(task)
        task = task._replace(target=max(task.target, floor + 0.3 * (1 - floor)))
        # Each batch of the sample is run a dozen times, which a short fit cannot afford.
        sample, _ = fit_auctions(task, auctions, steps, most=max(steps // 6, 2))
        find_dial(self.model, sample, task.forward)
        self.sweep("tokens", task.target)
        if best := self.best("tokens"):
            set_compute(self.model, _budget(best))
        return auctions

    def experts(self, undo: ExitStack) -> None:
        # A choice among classes for a short text survives far more than anything else.
        short = self.workload.items < _SHORT * self.workload.samples
        target = 0.3 if short and self.trial.kind == "classes" else 0.65
        task, steps, names = self.prepare("experts", target, undo)
        route_experts(task, names, undo, steps=steps, mask=self.trial.mask)
        self.sweep("experts", task.target)

    def both(self, auctions: list[TokenAuction], undo: ExitStack) -> None:
        """Each alone has a price at which it loses `max_loss`. Those two prices become one."""
        tokens, experts = self.best("tokens"), self.best("experts")
        if tokens is None or experts is None or min(tokens.speed_up, experts.speed_up) < 1.05:
            self.reasons["both"] = "it needs each route to gain by itself"
            return
        self.say("Putting tokens and experts under one price")
        token_budget, expert_budget = _budget(tokens), _budget(experts)
        set_compute(self.model, expert_budget)
        for auction in auctions:
            auction.attach(undo)
        equate(self.model, auctions, auctions[0].auction.price.item())
        task = self.task(0.5)[0]
        find_dial(self.model, task.batches.sample(16), task.forward)
        # MLPs are about two thirds of a block. Together, each route can have half of the loss.
        self.sweep("both", token_budget * (2 + expert_budget) / 3)

    def prepare(
        self, route: str, target: float, undo: ExitStack
    ) -> tuple[Task, int, list[str] | None]:
        """The task and steps of a route's fit, and the layers in which it can save time."""
        names = None
        if self.trial.runtime == "torch":
            self.say(f"Timing what {route} could save")
            bench, hopeful = self.bench, self.task(_HOPEFUL)[0]
            saved = screen(
                route, hopeful, bench.stock, self.trial.serve, bench.batches, self.trial.mask
            )
            names = [name for name, share in saved.items() if share > 0]
            most = 1 / max(1 - sum(saved[name] for name in names), 0.01)
            if most < _WORTHWHILE:
                raise NothingToConvert(
                    f"even at compute {_HOPEFUL} the model would be only {most:.2f}× as fast"
                )
            if dense := [name for name in saved if name not in names]:
                say(f"These gain no time, and stay dense: {', '.join(dense)}")
        self.say(f"Fitting {route}")
        unfuse(self.model, undo)
        return *self.task(target), None if names is None or "" in names else names

    def task(self, target: float) -> tuple[Task, int]:
        batches, steps = self.workload.fitting(self.data, _FIT_TIME * self.clock.left)
        kind, forward = self.trial.kind, self.trial.forward
        loss = "auto" if kind == "auto" else "kl" if kind in OF_ODDS else "mse"
        if kind == "spans":  # Both ends count, and neither can lie in the padding.
            forward = partial(_spans, forward, self.trial.mask)
        elif kind == "labels":  # They may be classes, or each a choice of its own.
            loss = "auto"
        return Task(self.model, batches, forward, loss, target), steps

    @torch.no_grad()
    def sweep(self, route: str, start: float) -> None:
        """Measure the model as it is now at a few budgets, and note how to get it back."""
        # Only the small tensors, such as prices, change later.
        state = self.model.state_dict()
        self.states[route] = {k: t.clone() if t.numel() < 2048 else t for k, t in state.items()}
        at, (low, _, high) = self.bench.entered(self.model), dial_of(self.model)

        def measure(compute: float) -> Row:
            self.clock.check()
            row = self.bench.measure(route, self.model, compute, at(compute))
            self.say(f"{route} at {compute:.2f}: {row.loss:.2%} lost, {row.speed_up:.2f}× as fast")
            if row.loss < -_IMPLAUSIBLE_GAIN:
                raise ValueError(
                    f"metric rose by {-row.loss:.0%} when the model got less compute. Higher must "
                    "be better: negate an error rate or a perplexity."
                )
            return row

        # A route that "both" may build on only has to gain at all.
        leader = None if "both" in self.routes and route != "both" else self.best()
        search(measure, start, (low, high), self.max_loss, leader.speed_up if leader else 1.1)
        if best := self.best(route):
            self.bench.time(best, at(best.compute))

    def best(self, *routes: str) -> Row | None:
        """The fastest row that is good enough, of these routes or of all."""
        rows = [row for row in self.bench.table.rows[1:] if row.route in (routes or ROUTES)]
        good = [row for row in rows if row.loss + row.allowance <= self.max_loss]
        # Within a route the lowest budget is the fastest, whatever a short timing says.
        lowest = {row.route: row for row in sorted(good, key=_budget, reverse=True)}
        return max(lowest.values(), key=lambda row: row.speed_up, default=None)

    def conclude(self) -> nn.Module:
        """Put the best setting in place, if it is worth it, and say what came of the attempt."""
        table, best = self.bench.table, self.best(*self.routes)
        lines = [f"Left out {route}: {reason}" for route, reason in self.reasons.items()]
        if self.clock.left < 0:
            lines.append("The time ran out. A higher time_limit would try more.")
        if self.bench.resolution > self.max_loss / 5:
            lines.append(
                f"The held-out sample is too small to be sure of a loss of {self.max_loss:.2%}, "
                f"so {self.bench.resolution:.2%} is added to each. Pass more batches, or a metric."
            )
        with ExitStack() as undo:
            if best is None or best.speed_up < _WORTHWHILE:
                table.choice = table.rows[0]
                lines.append(f"The model is unchanged: {self._obstacle(best)}.")
            else:
                table.choice = best
                rebuild(self.model, self.states[best.route], undo)
                load(self.model, self.states[best.route])
                set_compute(self.model, _budget(best))
                lines.append(
                    f"The model is {best.speed_up:.2f}× as fast, with {best.route} at compute "
                    f"{best.compute:.2f}, and loses {max(best.loss, 0):.2%}."
                )
            say("\n".join([*([repr(table)] if len(table.rows) > 1 else []), *lines]), insist=True)
            undo.pop_all()
        return self.model

    def _obstacle(self, best: Row | None) -> str:
        stock, *rows = self.bench.table.rows
        if best is not None:
            return f"within max_loss it is at best {best.speed_up:.2f}× as fast"
        if self.bench.resolution > self.max_loss:
            return "no setting can be shown to stay within max_loss"
        if stock.loss + stock.allowance > self.max_loss:
            return f"in {self.trial.runtime} even the stock model loses {stock.loss:.2%}"
        if rows:
            return "every setting that saves time loses more than max_loss"
        return "the time ran out first" if self.clock.left < 0 else "no route can save it time"

    @contextmanager
    def trying(self, route: str) -> Iterator[None]:
        """Note why a route doesn't suit the model, if it doesn't."""
        try:
            yield
        except NothingToConvert as error:
            self.reasons[route] = error.brief

    def say(self, message: str) -> None:
        say(f"[{self.clock}] {message}")


def _budget(row: Row) -> float:
    return 1 if row.compute is None else row.compute


def _spans(forward: Forward, mask: str | None, model: nn.Module, batch: Any) -> Tensor:
    return answers("spans", *with_padding(model, forward, batch, mask))[0]
