"""Cuts what a process does into steps, and adds them up. It is told of each activity when that ends.

A step runs from the end of the one before. Activities gather in a *pass*, from a fetch or a forward call to the next.
What a pass was for shows only later: it joins the step if a backward pass follows, is a step of its own if the process
never trains, and is otherwise evaluation.

A process may go through several models, one after the other, as a notebook does. Each has totals of its own.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Hashable
from typing import Any

from .batches import Batch
from .flops import Features, FlopEstimator
from .products import Product
from .spans import TIMES, CallKind, InputSizes, Span
from .totals import RECENT, WARM_UP_STEPS, Loader, ModelSequence, Totals
from .work import sum_products

# A gap with no known cause is a pause if it lasts more than PAUSE_STEPS steps and also PAUSE_S seconds.
PAUSE_STEPS = 10
PAUSE_S = 0.5
PAUSE_ON_GPU_S = 60  # on a GPU, a gap can be the host waiting for all the steps that it has queued


class Steps:
    """Groups the job's fetches, forward calls, backward passes and optimizer steps into steps, and totals them."""

    def __init__(self) -> None:
        self.training = False  # a backward pass or an optimizer step has been seen
        self.has_optimizer = False  # one has been made, whether or not it has stepped
        self.manual = False  # the job says where its steps end
        self.replays_graphs = False  # CUDA graphs, whose passes and products are not seen
        self.pause_s: float = PAUSE_S
        self.current = Span()  # the pass in progress
        self.last_activity_end_s: float | None = None
        self.saved = False  # the job has saved a checkpoint since then
        self.cpu_s = 0.0  # the process's CPU time by then
        self._steps_follow_loader = False  # in inference, a step is one batch of the loader and not one call
        self._loader_exhausted = False  # the loader has run out
        self._evaluating = False  # training is paused for evaluation
        self._longest_pass = 0  # in forward calls
        self._lead_optimizer: int | None = None  # the optimizer whose steps are counted
        self._other_optimizers: set[int] = set()  # those that have stepped since it did
        # The models that ran without gradients in the last step, as a teacher does.
        self._usually_without_gradients: set[Any] = set()
        self._without_gradients: set[Any] = set()  # the same for the step in progress
        self._training_mode: dict[Any, bool] = {}  # whether each model was in `train()` mode when it was last trained
        self.restart()

    def restart(self) -> None:
        """Discard all totals, because what was counted so far has turned out not to be the job's steps."""
        self.models = ModelSequence()
        self.totals = self.models.latest
        self._features: Features = {}  # of the last step
        self.last = self._step = Span()  # the last complete step, and the step in progress
        self._last_inputs: tuple[Loader | None, Batch | None] = None, None  # in the last step
        self._gaps: deque[float] = deque([0.0], maxlen=RECENT)  # from a step's start to its first activity
        self._step_began_s = self._step_began_cpu_s = 0.0  # the time and the CPU time at which the step began
        self._committed_until_s = 0.0  # when the last pass that joined the step ended
        self._backwards = 0  # backward passes since the last optimizer step
        self._fewest_backwards = 0  # before any one optimizer's step, in this step
        self._last_fetch_step = 0  # the number of the step that last fetched a batch, or 0

    @property
    def count(self) -> int:
        """Return the number of steps that the current model has taken."""
        return self.totals.count

    @property
    def activities_per_step(self) -> int:
        """Estimate from the last step how many events the fast path queues for one step."""
        training_activities = 2 if self.training else 0  # a backward pass and an optimizer step
        return max(self.last.fetches + self.last.forwards + training_activities, 1)

    def record_fetch(
        self, began_s: float, ended_s: float, cpu_s: float, loader: Loader | None, batch: Batch | None
    ) -> None:
        """Add the wait for a loader's batch or, if `loader` is None, for a loader to start or end.

        A fetch after a forward call begins a new pass.
        """
        if self.current.forwards:
            # A second fetch in inference shows that the loader's batches mark the steps.
            if self._inferring and not self._steps_follow_loader and self._last_fetch_step:
                self._steps_follow_loader = True
                if self.count >= self._last_fetch_step:  # each batch takes several calls, as in generation
                    self._drop_latest_model()
            self._end_pass()
        span = self._extend_pass(began_s, ended_s)
        span.data_wait_s += ended_s - began_s
        span.data_cpu_s += cpu_s
        if loader is None or (span.restarted and not span.fetches):  # between epochs, or an epoch's first batch
            span.epoch_wait_s += ended_s - began_s
        self._loader_exhausted = False
        if loader:
            span.fetches += 1
            span.loader, span.loaded, self._last_fetch_step = loader, batch, self.count + 1
        else:
            span.restarted = True

    def record_loader_end(self, began_s: float, ended_s: float, cpu_s: float) -> None:
        """Add the wait for a loader that has run out, and discard the pass in progress if it was validation."""
        self.record_fetch(began_s, ended_s, cpu_s, None, None)
        self._loader_exhausted = True
        if self._was_validation():
            self._take_back_inputs(self.totals)
            self._step, self._evaluating, self._committed_until_s = Span(), True, self._step_began_s
        if self._evaluating or (self._inferring and self.has_optimizer):
            self.current = Span()

    def _take_back_inputs(self, totals: Totals) -> None:
        """Remove from `totals` the batches and loader of the step in progress, which turned out to belong elsewhere."""
        totals.loader, batch = self._last_inputs
        for _ in range(min(self._step.batch_count, len(totals.batches))):
            totals.batches.pop()
        if batch and not totals.batches:
            totals.batches.append(batch)

    def _drop_latest_model(self) -> None:
        """Discard the current model's totals, and keep those of the earlier models."""
        earlier, number = self.models.earlier, self.totals.number
        self.restart()
        self.models.earlier, self.totals.number = earlier, number

    def _was_validation(self) -> bool:
        """Say whether the step in progress was validation that used neither `eval()` nor `no_grad()`.

        That shows only when a loader other than the training one runs out, and there has been no backward pass.
        """
        step, (training_loader, _) = self._step, self._last_inputs
        is_forward_only = step.forwards and not step.backward_s
        has_other_loader = training_loader and self.totals.loader and self.totals.loader != training_loader
        if not (self.training and is_forward_only and has_other_loader):
            return False
        return step.restarted and step.fetches > self.last.fetches

    def record_forward(
        self, began_s: float, ended_s: float, call: CallKind, batch: Batch | None, products: list[Product] | None = None
    ) -> None:
        """Add a call of a model. `products` are all since the last activity, or None if they were not observed."""
        span, is_evaluation = self.current, self.training and self._is_evaluation(call)
        if span.forwards and self._starts_pass(call, is_evaluation):
            self._end_pass()
        if not call.gradients:
            self._without_gradients.add(call.model)
        # Calls in several threads overlap, so only the time since the last activity counts.
        unshared_from_s = max(began_s, self.last_activity_end_s or began_s)
        span = self._extend_pass(unshared_from_s, ended_s)
        span.forward_s += ended_s - unshared_from_s
        span.forwards += 1
        span.add_call(call, InputSizes.of(batch))
        if products and (self._evaluating or span.paused_s):  # those before the call belong to the pause
            products = [product for product in products if product.time_s >= began_s]
        span.add_products(products)
        if batch:
            # The pass's batch is its first call's, unless the first call that trains takes another size.
            is_first_to_train = call.gradients and not span.learns
            if not span.main_batch or (is_first_to_train and batch.size != span.main_batch.size):
                span.main_batch, span.main_model, span.tokens = batch, call.model, 0
            if batch.is_tokens and call.model is span.main_model:
                span.tokens += batch.elements
        if is_evaluation:
            span.evaluated = self._evaluating = True
        elif call.gradients:
            span.learns = True
            self._resume_training()

    def record_backward(
        self, began_s: float, ended_s: float, repeated: bool = False, products: list[Product] | None = None
    ) -> None:
        """Add a backward pass, and move the pass in progress into the step.

        `repeated` means that an optimizer such as L-BFGS is going over the same batch again, which is not gradient
        accumulation.
        """
        self._extend_training_pass(began_s, ended_s).backward_s += ended_s - began_s
        self.current.add_products(products)
        if not repeated:
            self._backwards += 1
        self._commit_pass()
        if not self.has_optimizer and not self.manual:  # the job updates its weights by itself
            self._end_step(ended_s)

    def record_optimizer_step(
        self,
        began_s: float,
        ended_s: float,
        optimizer: int,
        reference: Hashable = None,
        products: list[Product] | None = None,
    ) -> None:
        """Add an optimizer's step, which normally ends the step. With several optimizers, one round of them does.

        `optimizer` is its `id`, which a later optimizer may reuse. `reference` is a weak reference that is never
        reused, and stands for the model if no call of the model is seen.
        """
        is_first_optimizer = self._lead_optimizer is None and self.count and not self.manual
        if is_first_optimizer and not self._switch_model_if_new():
            self._drop_latest_model()  # its steps so far were cut without knowing of an optimizer
        self.has_optimizer = True
        began_s = max(began_s, self.last_activity_end_s or began_s)  # its closure has been accounted for
        if self._follows_backward_at_once(began_s):  # the usual case, which needs no pass of its own
            self._step.optimizer_s += ended_s - began_s
            self._step.add_products(products)
            self.last_activity_end_s = self._committed_until_s = ended_s
        else:
            self._extend_training_pass(began_s, ended_s).optimizer_s += ended_s - began_s
            self.current.add_products(products)
            self._commit_pass()
        if self._is_rest_of_last_step():
            return
        self._step.optimizer = reference
        if optimizer != self._lead_optimizer and self._switch_model_if_new():
            self._lead_optimizer = optimizer
        if self._backwards:
            self._fewest_backwards = min(self._fewest_backwards or self._backwards, self._backwards)
            self._backwards = 0
        # A round ends with the lead optimizer. One that steps twice before the lead does takes over from it.
        if self._lead_optimizer in (None, optimizer) or optimizer in self._other_optimizers:
            self._lead_optimizer = optimizer
            self._other_optimizers.clear()
            if not self.manual:
                self._end_step(ended_s)
        else:
            self._other_optimizers.add(optimizer)

    def _follows_backward_at_once(self, began_s: float) -> bool:
        """Say whether the step in progress has had a backward pass, and neither an activity nor a pause since."""
        is_interrupted = self.current.began_s is not None or self.saved or self._evaluating
        return self._step.backward_s > 0 and not is_interrupted and began_s - self._committed_until_s <= self.pause_s

    def _is_rest_of_last_step(self) -> bool:
        """Say whether an optimizer was called with no pass since the last step, as DeepSpeed does for each group."""
        step, last = self._step, self.last
        passes_are_seen = (last.forwards or last.backward_s) and not self.replays_graphs
        return bool(passes_are_seen) and not (step.fetches or step.forwards or step.backward_s)

    def record_manual_step(
        self, now_s: float, samples: int | None, tokens: int | None, products: list[Product] | None = None
    ) -> None:
        """End the step because the job called `probe.step()`. `samples` and `tokens` override what was observed."""
        if self._evaluating:
            self.current = Span()
        if not self.between_steps or self._evaluating:
            self._extend_pass(now_s, now_s)
            self._resume_training()
            self._commit_pass()
        self.last_activity_end_s = now_s
        self._step.add_products(products)
        self._end_step(now_s, samples, tokens)

    def record_out_of_memory(self, call: CallKind) -> None:
        """Note that memory ran out in or after this call. If it was a new model's first, start that model's totals."""
        is_training_call = call.gradients and call.training
        if self.training and is_training_call and self.models.follow([call.model]):
            self.totals = self.models.latest
            self.last = self._step = Span()

    def finish(self) -> None:
        """End the last pass of an inference loop, unless it only calls another model, such as an image decoder."""
        is_other_model = self.totals.is_established and not any(
            call.model in self.totals.members for call in self.current.calls
        )
        if self._inferring and self.current.forwards and not is_other_model:
            self._end_pass()

    @property
    def between_steps(self) -> bool:
        """Say whether nothing has happened since the last step ended."""
        return self.current.began_s is None and self._step.began_s is None

    @property
    def _inferring(self) -> bool:
        """Say whether each pass is a step, because the job has neither trained nor marked its own steps."""
        return not self.training and not self.manual

    def _is_evaluation(self, call: CallKind) -> bool:
        """Say whether a forward call in a training job is evaluation, and so belongs to no step."""
        span, step = self.current, self._step
        if span.learns or (call.gradients and call.training):
            return False
        same_iterator = span.loader and self.totals.loader and span.loader.iterator == self.totals.loader.iterator
        continues_training_data = same_iterator and not span.restarted and not self._evaluating
        if continues_training_data and (not step.forwards or step.backward_s):
            return False
        if not call.training and self._training_mode.get(call.model):  # the job has switched it to `eval()`
            return True
        return not call.gradients and call.model not in self._usually_without_gradients

    def _starts_pass(self, call: CallKind, is_evaluation: bool) -> bool:
        """Say whether a forward call begins a new pass, given that the current pass already has one.

        In inference and evaluation it does when a model is called again, unless a loader's batches mark the passes. In
        training it never does.
        """
        span = self.current
        if self._inferring:
            if self._steps_follow_loader and self._loader_exhausted and span.forwards >= 2 * self._longest_pass:
                self._steps_follow_loader = False  # the calls go on long after the loader's last batch
            if self._steps_follow_loader and not self._loader_exhausted:
                return False
            if call.model not in self.totals.members and self._has_only_members(span):
                self._steps_follow_loader = False  # the job has moved on to another model
                return True
            if self._steps_follow_loader:
                return False
        elif not self._evaluating:
            return False
        evaluation_has_ended = span.evaluated and not is_evaluation
        return evaluation_has_ended or any(call.model is earlier.model for earlier in span.calls)

    def _has_only_members(self, span: Span) -> bool:
        """Say whether the current model is established, and the span calls none but its modules."""
        return self.totals.is_established and all(call.model in self.totals.members for call in span.calls)

    def _extend_pass(self, began_s: float, ended_s: float) -> Span:
        """Extend the current pass to cover an activity, and return the pass.

        The gap before the activity counts as a pause if it is long, or if the job saved a checkpoint in it.
        """
        span = self.current
        if self.totals.count and self.last_activity_end_s is not None and not self._evaluating:
            gap_s, starts_step = began_s - self.last_activity_end_s, self.between_steps
            is_long = (
                gap_s > self.pause_s
                and self.totals.timed
                and gap_s > PAUSE_STEPS * self.totals.sums["timed_s"] / self.totals.timed
            )
            if self.saved or is_long:
                span.paused_s += max(0, gap_s - self._usual_gap_s if starts_step else gap_s)
            elif starts_step:
                self._gaps.append(gap_s)
        if span.began_s is None:
            span.began_s = began_s
        self.last_activity_end_s, self.saved = ended_s, False
        return span

    @property
    def _usual_gap_s(self) -> float:
        """Return the median time between the end of a step and the next step's first activity."""
        return sorted(self._gaps)[len(self._gaps) // 2]

    def _end_pass(self) -> None:
        """End the current pass: discard it if it is evaluation, or add it to the step.

        In inference that ends the step.
        """
        if self._evaluating:
            self.current = Span()
            return
        self._longest_pass = max(self._longest_pass, self.current.forwards)
        self._commit_pass()
        if self._inferring:
            self._end_step(self._committed_until_s)

    def _extend_training_pass(self, began_s: float, ended_s: float) -> Span:
        """Extend the current pass to cover a backward pass or an optimizer step, and return the pass.

        The first of these shows that the job trains, so what was counted as inference is discarded.
        """
        if not self.training:
            self.training = True
            if not self.manual:
                self.restart()
        span = self._extend_pass(began_s, ended_s)
        self._resume_training()
        for call in span.calls:
            if call.gradients:
                self._training_mode[call.model] = call.training
        return span

    def _resume_training(self) -> None:
        """If the job was evaluating, go back to training and count the evaluation as a pause."""
        if self._evaluating:
            span, self._evaluating = self.current, False
            span.paused_s = max(0, (span.began_s or 0) - self._committed_until_s - self._usual_gap_s)

    def _commit_pass(self) -> None:
        """Move the current pass, with its batch and loader, into the step in progress, and begin an empty pass."""
        span, step, self.current = self.current, self._step, Span()
        batch = span.main_batch or (None if span.forwards else span.loaded)
        trains_on_batch = span.learns or span.backward_s or span.optimizer_s
        if batch and (trains_on_batch or not self.training):
            self.totals.batches.append(batch)
            span.batch_count, span.samples = 1, batch.size
            if batch.is_tokens and not span.tokens:
                span.tokens = batch.elements
        if span.loader:
            self.totals.loader = span.loader
        self._committed_until_s = self.last_activity_end_s or 0
        if step.began_s is None:
            self._step = span
        else:
            step.include(span)

    def _is_like_the_last(self, step: Span) -> bool:
        """Say whether a step after the warm-up makes the same calls as the last, so that it shows nothing new."""
        last = self.last
        is_same = step.calls == last.calls and step.optimizer is last.optimizer
        return is_same and self.totals.timed > 0 and bool(step.calls)

    def _switch_model_if_new(self) -> bool:
        """Return whether the step in progress is the first of another model, and if so move it to new totals."""
        previous_totals, step = self.totals, self._step
        if not self.models.follow(step.models(self.training)):
            return False
        totals = self.totals = self.models.latest
        totals.loader = previous_totals.loader if step.fetches else None
        if step.batch_count:
            totals.batches.append(previous_totals.batches[-1])
        self._take_back_inputs(previous_totals)
        # The new model's steps count from 1, so the last fetch was in step 1 or there has been none.
        self._last_fetch_step = min(self._last_fetch_step, step.fetches, 1)
        return True

    def _end_step(self, ended_s: float, samples: int | None = None, tokens: int | None = None) -> None:
        """End the step in progress, add it to its model's totals, and begin the next.

        `samples` and `tokens` are the job's own counts, where it gave them.
        """
        if not self._is_like_the_last(self._step):
            self._switch_model_if_new()
            self.totals.add_members(self._step.modules(), self._step.optimizer)
            self._features = self._step.features()
        step, totals, cpu_s = self._step, self.totals, self.cpu_s
        sums, loader = totals.sums, totals.loader
        batch = totals.batches[-1] if totals.batches else None
        accumulation = self._fewest_backwards or self._backwards
        takes_whole_batches = loader and batch and batch.size == loader.batch_size
        if step.fetches and takes_whole_batches:
            accumulation = min(accumulation, step.fetches)  # any further backward passes are other losses on a batch
        if accumulation:
            totals.accumulations.append(accumulation)
        # A batch that goes through the model more often than there are backward passes must not count twice.
        counted_share = min(1, accumulation / step.batch_count) if accumulation and step.batch_count else 1
        totals.count += 1
        timed_s = None
        if totals.count > WARM_UP_STEPS:
            wall_s = ended_s - self._step_began_s
            timed_s = max(0, wall_s - step.paused_s)
            totals.timed += 1
            sums["timed_s"] += timed_s
            sums["cpu_s"] += (cpu_s - self._step_began_cpu_s) * (timed_s / wall_s if wall_s else 0)
            sums["samples"] += round(step.samples * counted_share) if samples is None else samples
            sums["tokens"] += round(step.tokens * counted_share) if tokens is None else tokens
            for name in TIMES:
                sums[name] += getattr(step, name)
        self._count_flops(totals.flops, timed_s)
        self.last, self._step = step, Span()
        self._last_inputs = loader, batch
        self._usually_without_gradients, self._without_gradients = self._without_gradients, set()
        self._step_began_s = self._committed_until_s = ended_s
        self._step_began_cpu_s, self._backwards, self._fewest_backwards = cpu_s, 0, 0

    def _count_flops(self, flops: FlopEstimator, timed_s: float | None) -> None:
        """Pass the ending step to the FLOP estimator, with its products if they were all observed."""
        step = self._step
        if self.replays_graphs:
            flops.problem = "the job replays CUDA graphs, whose work gputop cannot see"
        # The first step also has whatever ran before it.
        if step.products is None or self.totals.count == 1:
            flops.add_unobserved(self._features, timed_s)
        else:
            flops.add_observed(self._features, sum_products(step.products), timed_s)
        step.products = None
