"""The search of `speed_up`: measures each runtime, and then each route in the best of them."""

import copy
import math
import warnings
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from itertools import chain
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from bidroute._utils.batches import Batches, Forward
from bidroute._utils.probes import copy_sharing, evaluating
from bidroute._utils.progress import say
from bidroute._utils.rejections import Rejection, call_theirs
from bidroute.core.layer import routed_layers
from bidroute.pricing import set_compute
from bidroute.pricing.calibration import find_dial, floor_of
from bidroute.pricing.dial import dial_of
from bidroute.pricing.market import Market
from bidroute.routes.exchange import equate
from bidroute.routes.outputs import with_padding
from bidroute.routes.registry import name_of, names_in
from bidroute.routes.route import Layers, NothingToConvert, Route
from bidroute.routes.task import Task
from bidroute.runtimes import RUNTIMES, Runtime, set_runtime
from bidroute.runtimes.served import Served, fitting_in, obstacle, scope_of, serve_in
from bidroute.search import answers
from bidroute.search.bench import Bench
from bidroute.search.budgets import search
from bidroute.search.measures import OF_CLASSES, OF_TOKENS
from bidroute.search.parts import Loss
from bidroute.search.plan import Clock, Workload
from bidroute.search.races import spread
from bidroute.search.report import UNROUTED, Row, figure
from bidroute.search.screening import WORTHWHILE, useful_layers
from bidroute.search.standings import CLEAR_GAIN, Standings, budget_of
from bidroute.search.trial import Trial, resolved

# The share of the time left that a fit may take, so that there is enough to judge it and go on.
_FIT_TIME = 0.33
_FIT_SECONDS = 140  # A longer fit gains little, so it takes a longer time limit than the default.
# An exported model takes at least this many times as long as its bare products.
_AROUND_PRODUCTS = 1.25
# An export goes before the routes if it may be this many times as fast as the best in PyTorch.
_PROMISING = 1.3
_EXPORT_PASSES = 20  # An export and its checks take as long as so many passes of the stock model.
# Auctions take at least this share of an exported model's time.
_EXPORTED_AUCTIONS = 0.15
# A metric that gains this much from less compute is one where lower is better.
_IMPLAUSIBLE_GAIN = 0.1


class Search:
    """One call of `speed_up`. Each setting is undone once it is measured.

    Attributes:
        reasons: Why a route or a runtime has no rows.
    """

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
        self.reasons: dict[str, str] = {}
        self._layers: dict[Route, Layers] = {}  # fitted, and taken out again
        self._states: dict[tuple[str, str], _State] = {}  # by route and runtime
        self._exports: dict[tuple[str, str], Served] = {}  # which take long to make again
        stock, sample = copy_sharing(model), data.sample(3)
        (usual,) = spread(sample, 1)
        sample.sort(key=lambda batch: batch is not usual)  # There may be time for only the first.
        with torch.no_grad():
            self.workload = Workload.of(stock, trial.forward, trial.answer, sample)
            if trial.metric is None:
                kind = resolved(trial.kind, stock, self.workload.answer)
                trial = trial._replace(kind=kind)
            count = self.workload.held_out(len(data), clock.limit, trial.kind)
            # Generations come in the order of their lengths, and the longest loses most.
            self.data, held = data.holding_out(count, last=trial.kind == "generated")
            self.say(f"Running the stock model on {len(held)} held-out batches")
            self.bench = Bench(stock, held, trial, hopeless=2 * max_loss)
        watched = {each: clock.watching(each) for each in (trial.forward, trial.answer)}
        self.trial = trial._replace(forward=watched[trial.forward], answer=watched[trial.answer])
        self.bench.trial = self.trial
        self.standings = Standings(self.bench.table.rows, max_loss)
        self._ground = self.bench.table.rows[0]  # the stock model, in the runtime that routes get

    def run(self, runtimes: list[str]) -> None:
        """Try each runtime, then the routes in the best one, and then in any that may beat it."""
        if self.bench.resolution > self.max_loss:
            return
        for name in runtimes:
            if reason := obstacle(name, scope_of(self.model)):
                self.reasons[name] = reason
        names = [name for name in runtimes if name not in self.reasons]
        rows = [self.unrouted(name) for name in names if not RUNTIMES[name].exports]
        doubtful: list[str] = []  # An export may take minutes, which the routes need more.
        for name in (name for name in names if RUNTIMES[name].exports):
            if self._hope(name) > _PROMISING:
                rows.append(self.unrouted(name))
            else:
                doubtful.append(name)
        # Routes are fitted in PyTorch if they can be, since each export of them takes long.
        good = sorted(
            filter(self.standings.passes, rows),
            key=lambda row: (RUNTIMES[row.runtime].exports, row.milliseconds),
        )
        if not good:
            return
        first, *others = good
        self._pace_by(first)
        self.routes()
        for row in chain(others, filter(self.standings.passes, map(self.export, doubtful))):
            if RUNTIMES[row.runtime].exports:
                self.carry_over(row, 1, _EXPORTED_AUCTIONS)
            elif first.bound - self.bench.resolution > self.max_loss / 3:
                self.carry_over(row, 0.75)  # A more exact runtime leaves the routes more to lose.

    @torch.no_grad()
    def unrouted(self, runtime: str) -> Row | None:
        """Measure the stock model in a runtime."""
        if runtime == Runtime.name:
            return self.bench.table.rows[0]
        with ExitStack() as undo:
            if not self._serve(UNROUTED, runtime, undo):
                return None
            milliseconds = self.bench.milliseconds(self.model)
            if (
                milliseconds > self.bench.table.rows[0].milliseconds
                and not RUNTIMES[runtime].exports
            ):
                self.reasons[runtime] = "it is slower than the stock model"
                return None
            return self._measure(UNROUTED, 1.0, runtime, milliseconds)

    def export(self, runtime: str) -> Row | None:
        """`unrouted`, unless the runtime's products alone are too slow, or the time too short."""
        if self._hope(runtime) < WORTHWHILE:
            self.reasons[runtime] = "it multiplies matrices too slowly to beat the fastest runtime"
        elif self.clock.left < _EXPORT_PASSES * self.workload.seconds:
            self.reasons[runtime] = "too little time was left to export the model"
        else:
            return self.unrouted(runtime)
        return None

    def _hope(self, runtime: str) -> float:
        """At best, how many times as fast it is as the fastest runtime so far, without routes."""
        rival = self.standings.fastest(UNROUTED)
        pace = rival and RUNTIMES[runtime].fastest_pace(min(round(self.workload.items), 1024))
        if not rival or not rival.flops or not pace:
            return math.inf
        return rival.milliseconds * pace / (1e3 * _AROUND_PRODUCTS * rival.flops)

    def routes(self) -> None:
        """Try each route alone, and then the sets of them."""
        settings = self.settings.values()
        for route in dict.fromkeys(route for routes in settings for route in routes):
            # A later route of a set has no use there unless the first is good.
            leaders = [routes[0] for routes in settings if route in routes]
            if route in leaders or any(self.standings.fastest(leader.name) for leader in leaders):
                try:
                    self.alone(route)
                except NothingToConvert as error:
                    self.reasons[route.name] = error.brief
        for name, routes in self.settings.items():
            if routes[1:]:
                self.together(name, routes)

    def alone(self, route: Route) -> None:
        """Fit one route where it can save time, and measure it."""
        samples = round(len(self.data) * self.workload.samples)
        if reason := route.obstacle(self.trial.kind, self.workload.output, samples):
            self.reasons[route.name] = reason
            return
        items, runtime = self.workload.items / self.workload.samples, self._ground.runtime
        task = self.task(route.first_budget(self.trial.kind, items))
        if RUNTIMES[runtime].exports or not route.screened:
            layers = route.find(task)
        else:
            self.say(f"Timing what {route.name} could save")
            best = self.standings.fastest(*self.settings)
            rival = 1 if best is None else best.speed_up / self._ground.speed_up
            layers = useful_layers(self.bench, runtime, route, task, rival)
        self.say(f"Fitting {route.name}")
        with ExitStack() as undo:
            route.install(self.model, layers, undo)
            with fitting_in(self.model, self._learning_runtime):
                task = self.task(task.target, route.samples)
                # Each batch of the sample is run a dozen times, which a short fit cannot afford.
                sample = route.sample(task)
                sample = Batches(sample, len(sample)).sample(max(task.steps // 6, 2))
                floor = floor_of(self.model, sample[:2], task.forward)
                top = Market(self.model).reach[1]
                lowest = floor + 0.3 * (top - floor)
                task = task._replace(target=max(task.target * top, lowest))
                route.fit(task, layers)
            self._layers[route] = layers
            self.sweep(route.name, self._ground, task.target, sample)
            self.simplify(route)

    @torch.no_grad()
    def simplify(self, route: Route) -> None:
        """Give the installed route plainer bids, if those pass at a lower budget than its own."""
        runtime, rows = self._ground.runtime, self.bench.table.rows
        fitted = [row for row in rows if (row.route, row.runtime) == (route.name, runtime)]
        lowest = min(map(budget_of, filter(self.standings.passes, fitted)), default=0)
        budgets = [each for each in route.simplify(self._layers[route]) if each < lowest - 0.01]
        if not budgets:
            return
        self.say(f"Trying {route.name} with plainer bids")
        state = _State.of(self.model, self._states[route.name, runtime].sample)
        outdated = [row for row in fitted if row is not max(fitted, key=budget_of)]
        for compute in reversed(budgets):
            set_compute(self.model, compute)
            with ExitStack() as undo:
                if not self._serve(route.name, runtime, undo):
                    return
                row = self._measure(route.name, compute, runtime)
            # The table keeps only the rows of the bids that can be put back.
            if not self.standings.passes(row):
                rows.pop()
                return
            rows[:] = [each for each in rows if each not in outdated]
            self._states[route.name, runtime] = state

    def together(self, name: str, routes: Sequence[Route]) -> None:
        """Each alone has a price at which it loses `max_loss`. Those prices become one."""
        least = CLEAR_GAIN * self._ground.speed_up
        rows = [
            row
            for route in routes
            if (row := self.standings.fastest(route.name)) and row.speed_up >= least
        ]
        if len(rows) < len(routes):
            self.reasons[name] = (
                f"{' and '.join(each.name for each in routes)} must each gain alone first"
            )
            return
        self.say(f"Putting {' and '.join(route.name for route in routes)} under one price")
        start = budget_of(rows[0])
        for row in rows:
            with ExitStack() as undo:
                self.install(row, undo)
        with ExitStack() as undo:
            for route in routes:
                route.install(self.model, self._layers[route], undo)
            for route, row in zip(routes[1:], rows[1:], strict=True):
                equate(self.model, self._layers[routes[0]], self._layers[route])
                # Together, each route can have only about half of the loss.
                start *= 1 - route.share * (1 - budget_of(row)) / 2
            # A route whose items are samples needs more of them for a dial.
            many = [self._states[each.name, rows[0].runtime] for each in routes if each.samples]
            sample = many[0].sample if many else self.task(start).batches.sample(16)
            self.sweep(name, self._ground, start, sample)

    def carry_over(self, unrouted: Row, lower: float, overhead: float = 0) -> None:
        """Measure the best routes in the runtime of that row, if they may be faster there.

        At best they reach a budget that is `lower` times theirs, and take this share more time.
        """
        best, fitted = self.standings.fastest(), self.standings.fastest(*self.settings)
        if best is None or fitted is None:
            return
        share = fitted.milliseconds / self._ground.milliseconds
        if RUNTIMES[unrouted.runtime].exports:  # Its time follows the FLOPs more closely.
            share = min(share, fitted.flops / unrouted.flops)
        if unrouted.milliseconds * (lower * share + overhead) * WORTHWHILE < best.milliseconds:
            with ExitStack() as undo:
                self.install(fitted, undo)
                sample = self._states[fitted.route, fitted.runtime].sample
                self.sweep(fitted.route, unrouted, budget_of(fitted), sample)

    def task(self, target: float, samples: int | None = None) -> Task:
        """A fit that suits the time that is left. `samples` is as in `Route`."""
        pace = self._ground.speed_up if RUNTIMES[self._ground.runtime].learns else 1
        seconds = min(_FIT_TIME * self.clock.left, max(_FIT_SECONDS, self.clock.limit / 6))
        if samples is None:
            batches, steps = self.workload.fitting(self.data, seconds * pace)
        else:
            batches, steps = self.data, self.workload.passes(samples, seconds * pace)
        kind, forward = self.trial.kind, self.trial.forward
        loss = "kl" if kind in (*OF_CLASSES, *OF_TOKENS) else "mse"
        if kind == "spans":  # Both ends count, and neither can lie in the padding.
            forward = partial(_spans, forward, self.trial.mask)
        elif kind in ("auto", "labels"):  # Labels may be classes, or each a choice of its own.
            loss = "auto"
        return Task(self.model, batches, forward, loss, target, steps, self.trial.mask)

    @torch.no_grad()
    def sweep(self, route: str, unrouted: Row, start: float, sample: list[Any]) -> None:
        """Calibrate the installed routes, and measure a few budgets in the runtime of that row."""
        model, runtime = self.model, unrouted.runtime
        first, *others = self._routes_of(route)
        with fitting_in(model, self._learning_runtime):
            task = self.task(start)._replace(batches=Batches(sample, len(sample)))
            if not others:  # A route can tell what its own auctions save only when it is alone.
                pace = 1e3 * unrouted.flops / unrouted.milliseconds
                first.thin(task, self._layers[first], pace, RUNTIMES[runtime].exports)
            find_dial(model, sample, task.forward, target=start)
        self._states[route, runtime] = _State.of(model, sample)
        low, _, high = dial_of(model)
        start = min(max(start, low), high)  # With fewer auctions, the dial ends sooner.

        top = Market(model).reach[1]  # Budgets are searched as shares of this.

        def measure(share: float) -> Row:
            self.clock.check()
            set_compute(model, compute := high if share >= high / top else max(share * top, low))
            return self._measure(route, compute, runtime) if compute < high else full

        # A route that others may join only has to gain at all.
        joined = {each.name for routes in self.settings.values() if routes[1:] for each in routes}
        leader = None if route in joined and unrouted is self._ground else self.standings.fastest()
        with ExitStack() as undo:
            set_compute(model, start)
            if not self._serve(route, runtime, undo):
                return
            # With every bid winning, it gives the runtime's own answers, and skips only padding.
            set_compute(model, high)
            if any(each.samples for each in self._routes_of(route)):
                self.trial.serve(model, self.bench.timed[0])  # The last blocks may still be cold.
            full = self._measure(route, high, runtime, loss=Loss(unrouted.loss, unrouted.allowance))
            to_beat = leader.speed_up if leader else WORTHWHILE * unrouted.speed_up
            search(measure, start / top, (low / top, high / top), self.max_loss, to_beat)

    def install(self, row: Row, undo: ExitStack) -> None:
        """Put the routes of a row in, at its budget."""
        if not row.routes:
            return
        for route in self._routes_of(row.route):
            route.install(self.model, self._layers[route], undo)
        for name, state in self._states[row.route, row.runtime].layers.items():
            self.model.get_submodule(name).load_state_dict(state)
        set_compute(self.model, budget_of(row))

    def warm(self, served: Served | None, row: Row) -> None:
        """Have the runtime of a row ready for the user's first call, without exporting again."""
        if served is not None and (earlier := self._exports.get((row.route, row.runtime))):
            served.take_over(earlier)
        with evaluating(self.model.modules()):
            self.trial.serve(self.model, self.bench.timed[0])

    def say(self, message: str) -> None:
        say(f"[{self.clock}] {message}")

    def _serve(self, route: str, runtime: str, undo: ExitStack) -> bool:
        """Put the model in a runtime, and return whether that takes its calls."""
        self.clock.check()
        served = serve_in(self.model, runtime, undo)
        if served is None:
            return True
        # A model's own code may not suit a runtime, as when it mixes up two dtypes.
        with Rejection() as rejection, warnings.catch_warnings(action="ignore"):
            call_theirs(self.trial.serve, self.model, self.bench.timed[0])
        if failure := f"the model raises {rejection.error!r}" if rejection else served.failure:
            self.reasons[runtime if route == UNROUTED else f"{route} in {runtime}"] = failure
        elif RUNTIMES[runtime].exports:
            self._exports[route, runtime] = served
        return not failure

    def _measure(
        self,
        route: str,
        compute: float,
        runtime: str,
        milliseconds: float | None = None,
        loss: Loss | None = None,
    ) -> Row:
        row = self.bench.measure(self.model, route, compute, runtime, milliseconds, loss)
        setting = f"{route} at {compute:.2f} in {runtime}" if row.routes else runtime
        lost = f"{row.loss:.2%} lost" + (f" ({part})" if (part := self.bench.weakest) else "")
        self.say(f"{setting}: {lost}, {figure(row.milliseconds)} ms, {row.speed_up:.2f}× as fast")
        if row.loss < -_IMPLAUSIBLE_GAIN:
            raise ValueError(
                f"metric rose by {-row.loss:.0%} when the model got less compute. Higher must "
                "be better: negate an error rate or a perplexity."
            )
        return row

    @torch.no_grad()
    def _pace_by(self, row: Row) -> None:
        """Give the routes the runtime of this row, and race them against the stock model in it."""
        self._ground = row
        if row.runtime != Runtime.name and not RUNTIMES[row.runtime].exports:
            # A route may reorder a linear layer's weights, so it needs its own.
            stock = self.bench.stock
            linear = (p for p in stock.parameters() if p.ndim <= 2)
            weights = {p: nn.Parameter(p.detach().clone(), False) for p in linear}
            pacer = set_runtime(
                copy_sharing(stock, cast(dict[Tensor, Tensor], weights)), row.runtime
            )
            self.trial.serve(pacer, self.bench.timed[0])
            self.bench.pacer = pacer, row.milliseconds

    @property
    def _learning_runtime(self) -> str:
        return self._ground.runtime if RUNTIMES[self._ground.runtime].learns else Runtime.name

    def _routes_of(self, name: str) -> list[Route]:
        return [route for route in self._layers if route.name in names_in(name)]


class _State(NamedTuple):
    """How to get a calibrated setting back."""

    layers: dict[str, dict[str, Any]]  # each one's `state_dict`
    sample: list[Any]  # the batches that it was calibrated on

    @classmethod
    def of(cls, model: nn.Module, sample: list[Any]) -> _State:
        layers = routed_layers(model).items()
        return cls({name: copy.deepcopy(layer.state_dict()) for name, layer in layers}, sample)


def _spans(forward: Forward, mask: str | None, model: nn.Module, batch: Any) -> Tensor:
    return answers.spans(*with_padding(model, forward, batch, mask)).values
