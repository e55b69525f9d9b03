"""The search of `speed_up`: fits each route, measures each setting, and keeps the best."""

import copy
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from bidroute._utils.batches import Batches, Forward
from bidroute._utils.probes import copy_sharing
from bidroute._utils.progress import say
from bidroute.core.auction import Auction
from bidroute.core.promise import Promise
from bidroute.pricing import set_compute
from bidroute.pricing.calibration import find_dial, find_price, floor_of
from bidroute.pricing.dial import dial_of
from bidroute.pricing.market import Market, priced_market
from bidroute.routes.exchange import equate
from bidroute.routes.outputs import with_padding
from bidroute.routes.registry import name_of
from bidroute.routes.route import Layers, NothingToConvert, Route
from bidroute.routes.task import Task
from bidroute.runtimes import RUNTIMES
from bidroute.search import answers
from bidroute.search.bench import Bench, Trial, resolved
from bidroute.search.budgets import search
from bidroute.search.measures import OF_CLASSES, OF_TOKENS
from bidroute.search.plan import Clock, Workload
from bidroute.search.races import savings
from bidroute.search.report import Row

_WORTHWHILE = 1.1
# What would be a good outcome, at which a route must save time to be tried at all.
_HOPEFUL = 0.3
# The share of the time left that a fit may take, so that there is enough to judge it and go on.
_FIT_TIME = 0.33
_SCREENING_SECONDS = 1.0
# A metric that gains this much from less compute is one where lower is better.
_IMPLAUSIBLE_GAIN = 0.1


class Search:
    """One call of `speed_up`. Each route is undone once it is measured, and the best put back."""

    def __init__(
        self,
        model: nn.Module,
        data: Batches,
        trial: Trial,
        max_loss: float,
        clock: Clock,
        settings: Sequence[tuple[Route, ...]],
    ) -> None:
        self.model, self.max_loss, self.clock = model, max_loss, clock
        self.settings = {name_of(routes): routes for routes in settings}
        self.reasons: dict[str, str] = {}  # why a route has no rows
        self.layers: dict[Route, Layers] = {}  # fitted, and taken out again
        self.prices: dict[str, dict[Auction, Any]] = {}  # each setting's states of its auctions
        stock, sample = copy_sharing(model), data.sample(3)
        with torch.no_grad():
            self.workload = Workload.of(stock, trial.forward, trial.answer, sample)
            if trial.metric is None:
                kind = resolved(trial.kind, stock, trial.answer(stock, sample[0]))
                trial = trial._replace(kind=kind)
            count = self.workload.held_out(len(data), clock.limit, trial.kind)
            # Generations come in the order of their lengths, and the longest loses most.
            self.data, held = data.holding_out(count, last=trial.kind == "generated")
            self.say(f"Running the stock model on {len(held)} held-out batches")
            self.bench = Bench(stock, held, trial, hopeless=2 * max_loss)
        watched = {each: clock.watching(each) for each in (trial.forward, trial.answer)}
        self.trial = trial._replace(forward=watched[trial.forward], answer=watched[trial.answer])
        self.bench.trial = self.trial

    def run(self) -> None:
        """Try each route alone, and then the sets of them."""
        stock = self.bench.table.rows[0]
        if self.bench.resolution > self.max_loss or stock.loss + stock.allowance > self.max_loss:
            return
        settings = self.settings.values()
        for route in dict.fromkeys(route for routes in settings for route in routes):
            # A later route of a set has no use there unless the first is good.
            leaders = [routes[0] for routes in settings if route in routes]
            if route in leaders or any(self.best(leader.name) for leader in leaders):
                try:
                    self.alone(route)
                except NothingToConvert as error:
                    self.reasons[route.name] = error.brief
        for name, routes in self.settings.items():
            if routes[1:]:
                self.together(name, routes)

    def alone(self, route: Route) -> None:
        """Fit one route where it can save time, and measure it."""
        items = self.workload.items / self.workload.samples
        task = self.task(route.first_budget(self.trial.kind, items))
        layers = route.find(task)
        if RUNTIMES[self.trial.runtime].exact:
            layers = self.screen(route, task, layers)
        self.say(f"Fitting {route.name}")
        with ExitStack() as undo:
            route.install(self.model, layers, undo)
            task = self.task(task.target)
            # Each batch of the sample is run a dozen times, which a short fit cannot afford.
            sample = route.sample(task)
            sample = Batches(sample, len(sample)).sample(max(task.steps // 6, 2))
            floor = floor_of(self.model, sample[:4], task.forward)
            top = Market(self.model).reach[1]
            lowest = floor + 0.3 * (top - floor)
            task = task._replace(target=max(task.target * top, lowest))
            route.fit(task, layers)
            find_dial(self.model, sample, task.forward, target=task.target)
            self.layers[route] = layers
            self.sweep(route.name, task.target)

    def together(self, name: str, routes: Sequence[Route]) -> None:
        """Each alone has a price at which it loses `max_loss`. Those prices become one."""
        rows = [row for route in routes if (row := self.best(route.name)) and row.speed_up >= 1.05]
        if len(rows) < len(routes):
            self.reasons[name] = "it needs each route to gain by itself"
            return
        self.say(f"Putting {' and '.join(route.name for route in routes)} under one price")
        start = _budget(rows[0])
        for route, row in zip(routes, rows, strict=True):
            with ExitStack() as undo:
                route.install(self.model, self.layers[route], undo)
                self._reprice(route.name)
                set_compute(self.model, _budget(row))
        with ExitStack() as undo:
            for route in routes:
                route.install(self.model, self.layers[route], undo)
            for route, row in zip(routes[1:], rows[1:], strict=True):
                equate(self.model, self.layers[routes[0]], self.layers[route])
                # Together, each route can have only about half of the loss.
                start *= 1 - route.share * (1 - _budget(row)) / 2
            task = self.task(start)
            find_dial(self.model, task.batches.sample(16), task.forward)
            self.sweep(name, start)

    def screen(self, route: Route, task: Task, layers: Layers) -> Layers:
        """The layers that can save time at the user's batch shape.

        Unfitted bids choose badly, but take as long as fitted ones.
        """
        self.say(f"Timing what {route.name} could save")
        model, bench, parts = self.model, self.bench, route.parts(layers)
        with ExitStack() as undo, torch.no_grad():
            route.install(model, layers, undo)
            market = Market(model)
            hope = _HOPEFUL * market.reach[1]
            spans = {name: part[:2] for name, part in parts.items()}
            with market.at(find_price(model, task.batches.sample(2), task.forward, hope)):
                models = bench.stock, model
                saved = savings(models, self.trial.serve, bench.batches, spans, _SCREENING_SECONDS)
        useful = [name for name, share in saved.items() if share > 0]
        most = 1 / max(1 - sum(saved[name] for name in useful), 0.01)
        if most < _WORTHWHILE:
            raise NothingToConvert(
                f"even at compute {hope:.2g} the model would be only {most:.2f}× as fast"
            )
        if dense := [name for name in saved if name not in useful]:
            say(f"These gain no time, and stay dense: {', '.join(dense)}")
        kept = {layer for name in useful for layer in parts[name].layers}
        return {name: layer for name, layer in layers.items() if name in kept}

    def task(self, target: float) -> Task:
        """A fit that suits the time that is left."""
        batches, steps = self.workload.fitting(self.data, _FIT_TIME * self.clock.left)
        kind, forward = self.trial.kind, self.trial.forward
        loss = "kl" if kind in (*OF_CLASSES, *OF_TOKENS) else "mse"
        if kind == "spans":  # Both ends count, and neither can lie in the padding.
            forward = partial(_spans, forward, self.trial.mask)
        elif kind in ("auto", "labels"):  # Labels may be classes, or each a choice of its own.
            loss = "auto"
        return Task(self.model, batches, forward, loss, target, steps, self.trial.mask)

    @torch.no_grad()
    def sweep(self, route: str, start: float) -> None:
        """Measure the model as it is now at a few budgets, and note how to get it back."""
        found = priced_market(self.model).auctions.values()
        self.prices[route] = {each: copy.deepcopy(each.state_dict()) for each in found}
        at, (low, _, high) = self.bench.loaded(self.model), dial_of(self.model)

        def measure(compute: float) -> Row:
            self.clock.check()
            row = self.bench.measure(route, self.model, compute, at(compute))
            lost = f"{row.loss:.2%} lost" + (f" ({part})" if (part := self.bench.weakest) else "")
            self.say(f"{route} at {compute:.2f}: {lost}, {row.speed_up:.2f}× as fast")
            if row.loss < -_IMPLAUSIBLE_GAIN:
                raise ValueError(
                    f"metric rose by {-row.loss:.0%} when the model got less compute. Higher must "
                    "be better: negate an error rate or a perplexity."
                )
            return row

        # A route that others may join only has to gain at all.
        joined = {each.name for routes in self.settings.values() if routes[1:] for each in routes}
        leader = None if route in joined else self.best()
        search(measure, start, (low, high), self.max_loss, leader.speed_up if leader else 1.1)
        if best := self.best(route):
            self.bench.time(best, at(best.compute))

    def best(self, *routes: str) -> Row | None:
        """The fastest row that is good enough, of these routes or of all."""
        rows = [row for row in self.bench.table.rows[1:] if not routes or row.route in routes]
        good = [row for row in rows if row.loss + row.allowance <= self.max_loss]
        # Within a route the lowest budget is the fastest, whatever a short timing says.
        lowest = {row.route: row for row in sorted(good, key=_budget, reverse=True)}
        return max(lowest.values(), key=lambda row: row.speed_up, default=None)

    def conclude(self) -> nn.Module:
        """Put the best setting in place, if it is worth it, and say what came of the attempt."""
        table, best = self.bench.table, self.best(*self.settings)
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
                for route in self.settings[best.route]:
                    route.install(self.model, self.layers[route], undo)
                self._reprice(best.route)
                set_compute(self.model, _budget(best))
                Promise(self.max_loss, self.trial.runtime).attach(self.model)
                lines.append(
                    f"The model is {best.speed_up:.2f}× as fast, with {best.route} at compute "
                    f"{best.compute:.2f}, and loses {max(best.loss, 0):.2%}."
                )
            say("\n".join([*([repr(table)] if len(table.rows) > 1 else []), *lines]), insist=True)
            undo.pop_all()
        return self.model

    def _reprice(self, setting: str) -> None:
        for auction, state in self.prices[setting].items():
            auction.load_state_dict(state)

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

    def say(self, message: str) -> None:
        say(f"[{self.clock}] {message}")


def _budget(row: Row) -> float:
    return 1 if row.compute is None else row.compute


def _spans(forward: Forward, mask: str | None, model: nn.Module, batch: Any) -> Tensor:
    return answers.spans(*with_padding(model, forward, batch, mask)).values
