"""Cuts what a process does into steps, and adds them up. It is told of each activity when that ends.

A step runs from the end of the one before. Activities gather in a *pass*, from a fetch or a forward call to the next.
What a pass was for shows only later: it joins the step if a backward pass follows, is a step of its own if the process
never trains, and is otherwise evaluation.
"""

from __future__ import annotations

from collections import Counter, defaultdict, deque
from typing import Any, NamedTuple

from .batches import Batch

WARM_UP_STEPS = 2  # the first has no beginning; in the second, optimizer state is new and graphs are compiled again
RECENT = 32  # steps or batches from which the usual one is taken
PAUSE_STEPS = 10  # a gap with no known cause is a pause if it lasts this many steps, and also:
PAUSE_S = 0.5
PAUSE_ON_GPU_S = 60  # there a gap can be the host waiting for all the steps that it has queued
TIMES = ("data_wait_s", "epoch_wait_s", "data_cpu_s", "forward_s", "backward_s", "optimizer_s", "paused_s")


class Loader(NamedTuple):
    iterator: int
    batch_size: int | None
    workers: int
    pin_memory: bool
    persistent_workers: bool


class Call(NamedTuple):
    """A way in which a model is called."""

    model: Any
    gradients: bool
    training: bool
    needs_input_gradient: bool
    decodes: bool  # one token for each sample


class Span:
    """What happened in a pass, or in a step."""

    began_s: float | None = None
    data_wait_s = epoch_wait_s = data_cpu_s = forward_s = backward_s = optimizer_s = paused_s = 0.0
    fetches = forwards = tokens = samples = heads = 0
    loader: Loader | None = None
    loaded: Batch | None = None
    head: Batch | None = None  # what the pass's first forward call took
    head_model: Any = None
    restarted = evaluated = learns = False

    def __init__(self) -> None:
        self.elements: dict[Call, int] = {}  # of input


class Steps:
    def __init__(self) -> None:
        self.training = False
        self.has_optimizer = False  # one has been made, whether or not it has stepped
        self.manual = False  # the job says where its steps end
        self.pause_s: float = PAUSE_S
        self.current = Span()
        self.mark_s: float | None = None  # when the last activity ended
        self.saved = False  # since then
        self.cpu_s = 0.0  # of the process, by then
        self._by_loader = self._exhausted = self._evaluating = False
        self._longest_pass = 0
        self._lead: int | None = None  # the optimizer whose steps are counted
        self._others: set[int] = set()  # those that have stepped since it did
        self._habits: set[Any] = set()  # models that ran without gradients in the last step, as a teacher does
        self._without_gradients: set[Any] = set()
        self._training_mode: dict[Any, bool] = {}
        self.restart()

    def restart(self) -> None:
        """What was counted so far turned out not to be the job's steps."""
        self.count = self.timed = 0
        self.sums: dict[str, float] = defaultdict(int)
        self.elements: Counter[Call] = Counter()
        self.last = self._step = Span()
        self.loader: Loader | None = None
        self._trained_on: tuple[Loader | None, Batch | None] = None, None  # in the last step
        self.batches: deque[Batch] = deque(maxlen=RECENT)
        self.accumulations: deque[int] = deque(maxlen=RECENT)
        self._gaps: deque[float] = deque([0.0], maxlen=RECENT)  # from a step's start to its first activity
        self._began_s = self._settled_s = self._cpu_s = self._own_s = 0.0
        self._backwards = self._fewest_backwards = self._fetched_at = 0

    def fetched(self, began_s: float, ended_s: float, cpu_s: float, loader: Loader | None, batch: Batch | None) -> None:
        """A loader delivered a batch or, where there is no `loader`, started."""
        if self.current.forwards:
            if self._inferring and not self._by_loader and self._fetched_at:
                self._by_loader = True
                if self.count >= self._fetched_at:  # each batch takes several calls, as in generation
                    self.restart()
            self._end_pass()
        span = self._join(began_s, ended_s)
        span.data_wait_s += ended_s - began_s
        span.data_cpu_s += cpu_s
        if loader is None or (span.restarted and not span.fetches):
            span.epoch_wait_s += ended_s - began_s
        self._exhausted = False
        if loader:
            span.fetches += 1
            span.loader, span.loaded, self._fetched_at = loader, batch, self.count + 1
        else:
            span.restarted = True

    def exhausted(self, began_s: float, ended_s: float, cpu_s: float) -> None:
        self.fetched(began_s, ended_s, cpu_s, None, None)
        self._exhausted = True
        if self._was_validation():
            for _ in range(min(self._step.heads, len(self.batches))):
                self.batches.pop()
            self.batches.extend([self._trained_on[1]] * (not self.batches) if self._trained_on[1] else ())
            self.loader, self._settled_s = self._trained_on[0], self._began_s
            self._step, self._evaluating = Span(), True
        if self._evaluating or (self._inferring and self.has_optimizer):
            self.current = Span()

    def _was_validation(self) -> bool:
        """With neither `eval()` nor `no_grad`, it shows only in that another loader ran out with no backward pass."""
        step, trained = self._step, self._trained_on[0]
        if not self.training or step.backward_s or not step.forwards or not (trained and self.loader):
            return False
        return step.restarted and self.loader != trained and step.fetches > self.last.fetches

    def forward(self, began_s: float, ended_s: float, call: Call, batch: Batch | None) -> bool:
        """Whether it may be part of a step."""
        span, evaluates = self.current, self.training and self._evaluates(call)
        if span.forwards and self._starts_pass(call, evaluates):
            self._end_pass()
        if not call.gradients:
            self._without_gradients.add(call.model)
        span = self._join(max(began_s, self.mark_s or began_s), ended_s)  # calls in several threads overlap
        span.forward_s += ended_s - self._joined_s
        span.forwards += 1
        span.elements[call] = span.elements.get(call, 0) + (batch.elements if batch else 1)
        if batch:
            if not span.head or (call.gradients and not span.learns and batch.size != span.head.size):
                span.head, span.head_model, span.tokens = batch, call.model, 0
            if batch.ids and call.model is span.head_model:
                span.tokens += batch.elements
        if evaluates:
            span.evaluated = self._evaluating = True
        elif call.gradients:
            span.learns = True
            self._resume()
        return not self._evaluating

    def backward(self, began_s: float, ended_s: float, repeated: bool = False) -> None:
        """`repeated`: an optimizer is going over the same batch again."""
        self._train(began_s, ended_s).backward_s += ended_s - began_s
        self._backwards += not repeated
        self._commit()
        if not self.has_optimizer and not self.manual:  # the job updates its weights by itself
            self._close(ended_s)

    def optimized(self, began_s: float, ended_s: float, optimizer: int) -> None:
        """With several optimizers, a round of them is one step."""
        if self._lead is None and self.count and not self.manual:
            self.restart()
        self.has_optimizer = True
        began_s = max(began_s, self.mark_s or began_s)  # its closure has been accounted for
        self._train(began_s, ended_s).optimizer_s += ended_s - began_s
        self._commit()
        if self._backwards:
            self._fewest_backwards = min(self._fewest_backwards or self._backwards, self._backwards)
            self._backwards = 0
        if self._lead in (None, optimizer) or optimizer in self._others:
            self._lead = optimizer
            self._others.clear()
            if not self.manual:
                self._close(ended_s)
        else:
            self._others.add(optimizer)

    def told(self, now_s: float, samples: int | None, tokens: int | None) -> None:
        """The job says that a step has ended."""
        if self._evaluating:
            self.current = Span()
        if not self.between_steps or self._evaluating:
            self._join(now_s, now_s)
            self._resume()
            self._commit()
        self.mark_s = now_s
        self._close(now_s, samples, tokens)

    def finish(self) -> None:
        if self._inferring and self.current.forwards:
            self._end_pass()

    def leave_out(self, seconds: float) -> None:
        """The probe's own work, just after an activity."""
        self._own_s += seconds
        self.mark_s = (self.mark_s or 0) + seconds

    @property
    def between_steps(self) -> bool:
        return self.current.began_s is None and self._step.began_s is None

    @property
    def _inferring(self) -> bool:
        return not self.training and not self.manual

    def _evaluates(self, call: Call) -> bool:
        span, step = self.current, self._step
        if span.learns or (call.gradients and call.training):
            return False
        goes_on = span.loader and self.loader and span.loader.iterator == self.loader.iterator and not span.restarted
        if goes_on and not self._evaluating and (not step.forwards or step.backward_s):
            return False
        if not call.training and self._training_mode.get(call.model):
            return True
        return not call.gradients and call.model not in self._habits

    def _starts_pass(self, call: Call, evaluates: bool) -> bool:
        span = self.current
        if self._inferring:
            if self._by_loader and self._exhausted and span.forwards >= 2 * self._longest_pass:
                self._by_loader = False
            if self._by_loader:
                return False
        elif not self._evaluating:
            return False
        return (span.evaluated and not evaluates) or any(call.model is made.model for made in span.elements)

    def _join(self, began_s: float, ended_s: float) -> Span:
        """Puts an activity in the current pass, and judges the gap before it."""
        span = self.current
        if self.count and self.mark_s is not None and not self._evaluating:
            gap_s, first = began_s - self.mark_s, self.between_steps
            long = gap_s > self.pause_s and self.timed and gap_s > PAUSE_STEPS * self.sums["timed_s"] / self.timed
            if self.saved or long:
                span.paused_s += max(0, gap_s - first * self._usual_gap_s)
            elif first:
                self._gaps.append(gap_s)
        if span.began_s is None:
            span.began_s = began_s
        self._joined_s, self.mark_s, self.saved = began_s, ended_s, False
        return span

    @property
    def _usual_gap_s(self) -> float:
        return sorted(self._gaps)[len(self._gaps) // 2]

    def _end_pass(self) -> None:
        if self._evaluating:
            self.current = Span()
            return
        self._longest_pass = max(self._longest_pass, self.current.forwards)
        self._commit()
        if self._inferring:
            self._close(self._settled_s)

    def _train(self, began_s: float, ended_s: float) -> Span:
        if not self.training:
            self.training = True
            if not self.manual:
                self.restart()
        span = self._join(began_s, ended_s)
        self._resume()
        for call in span.elements:
            if call.gradients:
                self._training_mode[call.model] = call.training
        return span

    def _resume(self) -> None:
        if self._evaluating:
            span, self._evaluating = self.current, False
            span.paused_s = max(0, (span.began_s or 0) - self._settled_s - self._usual_gap_s)

    def _commit(self) -> None:
        span, step, self.current = self.current, self._step, Span()
        head = span.head or (None if span.forwards else span.loaded)
        if head and (not self.training or span.learns or span.backward_s or span.optimizer_s):
            self.batches.append(head)
            span.heads, span.samples = 1, head.size
            span.tokens = span.tokens or head.ids * head.elements
        self.loader = span.loader or self.loader
        self._settled_s = self.mark_s or 0
        if step.began_s is None:
            self._step = span
            return
        for name, value in vars(span).items():
            if name in _ADDED:
                setattr(step, name, getattr(step, name) + value)
        for call, elements in span.elements.items():
            step.elements[call] = step.elements.get(call, 0) + elements

    def _close(self, ended_s: float, samples: int | None = None, tokens: int | None = None) -> None:
        step, sums, cpu_s = self._step, self.sums, self.cpu_s
        accumulation = self._fewest_backwards or self._backwards
        if step.fetches and self.loader and self.batches and self.batches[-1].size == self.loader.batch_size:
            accumulation = min(accumulation, step.fetches)  # several losses on one batch
        if accumulation:
            self.accumulations.append(accumulation)
        share = min(1, accumulation / step.heads) if accumulation and step.heads else 1
        self.count += 1
        if self.count > WARM_UP_STEPS:
            whole_s = ended_s - self._began_s
            timed_s = max(0, whole_s - step.paused_s - self._own_s)
            self.timed += 1
            sums["timed_s"] += timed_s
            sums["cpu_s"] += (cpu_s - self._cpu_s) * (timed_s / whole_s if whole_s else 0)
            sums["samples"] += round(step.samples * share) if samples is None else samples
            sums["tokens"] += round(step.tokens * share) if tokens is None else tokens
            for name in TIMES:
                sums[name] += getattr(step, name)
            for call, elements in step.elements.items():
                self.elements[call] += elements
        self.last, self._step = step, Span()
        self._trained_on = self.loader, self.batches[-1] if self.batches else None
        self._habits, self._without_gradients = self._without_gradients, set()
        self._began_s = self._settled_s = ended_s
        self._cpu_s, self._own_s, self._backwards, self._fewest_backwards = cpu_s, 0.0, 0, 0


_ADDED = {*TIMES, "restarted", "fetches", "forwards", "tokens", "samples", "heads"}
