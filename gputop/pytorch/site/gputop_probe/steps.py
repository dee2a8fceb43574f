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
from .totals import RECENT_STEPS, WARM_UP_STEPS, Loader, ModelSequence, Totals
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
        self.job_marks_steps = False  # it calls `probe.step()` to say where its steps end
        self.replays_graphs = False  # CUDA graphs, whose passes and products are not seen
        self.min_pause_s: float = PAUSE_S
        self.current_pass = Span()  # the work on one batch, until it is known whether that is training or evaluation
        self.last_activity_end_s: float | None = None
        self.saved_checkpoint = False  # since the last activity ended
        self.cpu_s = 0.0  # the process's CPU time at the last activity
        self._steps_follow_loader = False  # in inference, a step is one batch of the loader and not one call
        self._loader_exhausted = False  # the loader has run out
        self._evaluating = False  # training is paused for evaluation
        self._most_forwards_in_pass = 0
        self._step_ending_optimizer: int | None = None  # the id of the one whose `step()` ends a step
        self._other_optimizers: set[int] = set()  # the ids of those that have stepped since that one did
        # The models that ran without gradients in the last step, as a teacher does.
        self._no_grad_models_last_step: set[Any] = set()
        self._no_grad_models: set[Any] = set()  # the same for the step in progress
        self._training_mode: dict[Any, bool] = {}  # whether each model was in `train()` mode when it was last trained
        self.restart()

    def restart(self) -> None:
        """Discard all totals, because what was counted so far has turned out not to be the job's steps."""
        self.models = ModelSequence()
        self.totals = self.models.latest
        self._features: Features = {}  # the last step's input sizes, from which its FLOPs are predicted
        self.last_step = self._open_step = Span()  # the last complete step, and the step in progress
        self._last_loader_and_batch: tuple[Loader | None, Batch | None] = None, None
        # From a step's start to its first activity.
        self._gaps_before_step_s: deque[float] = deque([0.0], maxlen=RECENT_STEPS)
        self._step_began_s = self._step_began_cpu_s = 0.0  # the time and the CPU time at which the step began
        self._open_step_until_s = 0.0  # when the last pass that joined the step ended
        self._backward_passes = 0  # since the last optimizer step
        self._fewest_backward_passes = 0  # that came before any one optimizer's `step()`, in this step
        self._last_fetch_step = 0  # the number of the step that last fetched a batch, or 0

    @property
    def count(self) -> int:
        """Return the number of steps that the current model has taken."""
        return self.totals.count

    @property
    def activities_per_step(self) -> int:
        """Estimate from the last step how many fetches, forward and backward passes and optimizer steps a step has."""
        training_activities = 2 if self.training else 0  # a backward pass and an optimizer step
        return max(self.last_step.fetches + self.last_step.forwards + training_activities, 1)

    def record_fetch(
        self, began_s: float, ended_s: float, cpu_s: float, loader: Loader | None, batch: Batch | None
    ) -> None:
        """Record the wait for a DataLoader's batch or, if `loader` is None, for a loader to start or run out.

        A fetch after a forward call ends the current pass, which is the work on the previous batch.
        """
        if self.current_pass.forwards:
            # In inference each model call counts as a step, until a second fetch shows that a step is one batch.
            if self._inferring and not self._steps_follow_loader and self._last_fetch_step:
                self._steps_follow_loader = True
                # If that batch took several calls, as in generation, the steps counted so far were wrong.
                if self.count >= self._last_fetch_step:
                    self._drop_latest_model()
            self._end_pass()
        span = self._extend_pass(began_s, ended_s)
        span.data_wait_s += ended_s - began_s
        span.data_cpu_s += cpu_s
        if loader is None or (span.loader_restarted and not span.fetches):  # between epochs, or an epoch's first batch
            span.epoch_wait_s += ended_s - began_s
        self._loader_exhausted = False
        if loader:
            span.fetches += 1
            span.loader, span.fetched_batch, self._last_fetch_step = loader, batch, self.count + 1
        else:
            span.loader_restarted = True

    def record_loader_end(self, began_s: float, ended_s: float, cpu_s: float) -> None:
        """Record the wait for a DataLoader that has run out, and discard the work in progress if it was validation."""
        self.record_fetch(began_s, ended_s, cpu_s, loader=None, batch=None)
        self._loader_exhausted = True
        if self._was_validation():
            self._undo_open_step_inputs(self.totals)
            self._open_step, self._evaluating, self._open_step_until_s = Span(), True, self._step_began_s
        is_validating_before_training = self._inferring and self.has_optimizer
        if self._evaluating or is_validating_before_training:
            self.current_pass = Span()

    def _undo_open_step_inputs(self, totals: Totals) -> None:
        """Remove from `totals` the batches and the loader that the unfinished step added, and restore the last step's.

        This is for a step that has turned out to be validation, or another model's.
        """
        totals.loader, batch = self._last_loader_and_batch
        for _ in range(min(self._open_step.batch_count, len(totals.batches))):
            totals.batches.pop()
        if batch and not totals.batches:
            totals.batches.append(batch)

    def _drop_latest_model(self) -> None:
        """Discard the current model's totals, and keep those of the earlier models."""
        earlier, number = self.models.earlier, self.totals.number
        self.restart()
        self.models.earlier, self.totals.number = earlier, number

    def _was_validation(self) -> bool:
        """Say whether the unfinished step was really a validation loop that used neither `eval()` nor `no_grad()`.

        That shows only when a loader other than the training one runs out, after more batches than a step takes and
        with no backward pass.
        """
        step, (training_loader, _) = self._open_step, self._last_loader_and_batch
        is_forward_only = step.forwards and not step.backward_s
        has_other_loader = training_loader and self.totals.loader and self.totals.loader != training_loader
        if not (self.training and is_forward_only and has_other_loader):
            return False
        return step.loader_restarted and step.fetches > self.last_step.fetches

    def record_forward(
        self, began_s: float, ended_s: float, call: CallKind, batch: Batch | None, products: list[Product] | None = None
    ) -> None:
        """Record a model's forward call in the current pass (the work on one batch), or in a new pass if it begins one.

        It also decides whether the job is training or evaluating. `products` are the matrix products since the last
        recorded activity, or None if they were not observed.
        """
        span, is_evaluation = self.current_pass, self.training and self._is_evaluation(call)
        if span.forwards and self._starts_pass(call, is_evaluation):
            self._end_pass()
        if not call.gradients:
            self._no_grad_models.add(call.model)
        # Calls in several threads overlap, so only the time since the last activity counts.
        unshared_from_s = max(began_s, self.last_activity_end_s or began_s)
        span = self._extend_pass(unshared_from_s, ended_s)
        span.forward_s += ended_s - unshared_from_s
        span.forwards += 1
        span.add_call(call, InputSizes.of(batch))
        if products and (self._evaluating or span.paused_s):  # drop those that ran during the pause before this call
            products = [product for product in products if product.time_s >= began_s]
        span.add_products(products)
        if batch:
            # The batch that is reported is the first call's, unless the first call with gradients has another size.
            is_first_to_train = call.gradients and not span.has_training_call
            if not span.main_batch or (is_first_to_train and batch.size != span.main_batch.size):
                span.main_batch, span.main_model, span.tokens = batch, call.model, 0
            if batch.is_tokens and call.model is span.main_model:
                span.tokens += batch.elements
        if is_evaluation:
            span.has_evaluation_call = self._evaluating = True
        elif call.gradients:
            span.has_training_call = True
            self._resume_training()

    def record_backward(
        self, began_s: float, ended_s: float, repeats_batch: bool = False, products: list[Product] | None = None
    ) -> None:
        """Record a backward pass. It shows that the work on this batch was training, so that work joins the step.

        `repeats_batch` means that an optimizer such as L-BFGS is going over the same batch again, which is not gradient
        accumulation. `products` are the matrix products since the last recorded activity, or None if not observed.
        """
        self._extend_training_pass(began_s, ended_s).backward_s += ended_s - began_s
        self.current_pass.add_products(products)
        if not repeats_batch:
            self._backward_passes += 1
        self._move_pass_into_step()
        # The job updates its weights by hand, so this ends the step.
        if not self.has_optimizer and not self.job_marks_steps:
            self._end_step(ended_s)

    def record_optimizer_step(
        self,
        began_s: float,
        ended_s: float,
        optimizer: int,
        reference: Hashable = None,
        products: list[Product] | None = None,
    ) -> None:
        """Record a call of an optimizer's `step()`, which normally ends the training step.

        With several optimizers, as in a GAN, only one of them ends it. `optimizer` is the optimizer's `id`, which a
        later one may reuse. `reference` is a weak reference that is never reused, and stands for the model if no call
        of the model is seen. `products` are the matrix products since the last recorded activity.
        """
        is_first_optimizer = self._step_ending_optimizer is None and self.count and not self.job_marks_steps
        if is_first_optimizer and not self._switch_model_if_new():
            self._drop_latest_model()  # its steps so far ended at backward passes, as no optimizer was known
        self.has_optimizer = True
        began_s = max(began_s, self.last_activity_end_s or began_s)  # a closure's passes are already recorded
        if self._follows_backward_at_once(began_s):  # the usual case: add it straight to the step
            self._open_step.optimizer_s += ended_s - began_s
            self._open_step.add_products(products)
            self.last_activity_end_s = self._open_step_until_s = ended_s
        else:
            self._extend_training_pass(began_s, ended_s).optimizer_s += ended_s - began_s
            self.current_pass.add_products(products)
            self._move_pass_into_step()
        if self._is_rest_of_last_step():
            return
        self._open_step.optimizer = reference
        if optimizer != self._step_ending_optimizer and self._switch_model_if_new():
            self._step_ending_optimizer = optimizer
        if self._backward_passes:
            self._fewest_backward_passes = min(
                self._fewest_backward_passes or self._backward_passes, self._backward_passes
            )
            self._backward_passes = 0
        # The first optimizer seen ends the steps. Another takes that over if it steps twice while that one does not.
        if self._step_ending_optimizer in (None, optimizer) or optimizer in self._other_optimizers:
            self._step_ending_optimizer = optimizer
            self._other_optimizers.clear()
            if not self.job_marks_steps:
                self._end_step(ended_s)
        else:
            self._other_optimizers.add(optimizer)

    def _follows_backward_at_once(self, began_s: float) -> bool:
        """Say whether an optimizer step that began at `began_s` came straight after this step's backward pass.

        There must have been no fetch, forward call, checkpoint, evaluation or long gap in between.
        """
        is_interrupted = self.current_pass.began_s is not None or self.saved_checkpoint or self._evaluating
        return (
            self._open_step.backward_s > 0
            and not is_interrupted
            and began_s - self._open_step_until_s <= self.min_pause_s
        )

    def _is_rest_of_last_step(self) -> bool:
        """Say whether this optimizer call belongs to the step that has just ended, as no other work has come since.

        DeepSpeed calls the optimizer once for each parameter group. This can be told only in a job whose forward or
        backward passes are visible, which under CUDA graphs they are not.
        """
        step, last = self._open_step, self.last_step
        passes_are_seen = (last.forwards or last.backward_s) and not self.replays_graphs
        return bool(passes_are_seen) and not (step.fetches or step.forwards or step.backward_s)

    def record_manual_step(
        self, now_s: float, samples: int | None, tokens: int | None, products: list[Product] | None = None
    ) -> None:
        """End the step because the job called `probe.step()`. `samples` and `tokens` override what was observed.

        Any evaluation in progress ends here, and counts as a pause and not as part of the step.
        """
        if self._evaluating:
            self.current_pass = Span()
        if not self.between_steps or self._evaluating:
            self._extend_pass(now_s, now_s)
            self._resume_training()
            self._move_pass_into_step()
        self.last_activity_end_s = now_s
        self._open_step.add_products(products)
        self._end_step(now_s, samples, tokens)

    def record_out_of_memory(self, call: CallKind) -> None:
        """Note that memory ran out in or after this model call.

        If it was the first training call of a new model, start that model's totals, so that the error is not blamed on
        the previous model.
        """
        is_training_call = call.gradients and call.training
        if self.training and is_training_call and self.models.switch_if_new([call.model]):
            self.totals = self.models.latest
            self.last_step = self._open_step = Span()

    def finish(self) -> None:
        """At exit, count the last batch of an inference loop as a step, since no later batch will come to end it.

        It is not counted if it only calls another model, such as an image decoder after a diffusion loop.
        """
        is_other_model = self.totals.is_established and not any(
            call.model in self.totals.steps_by_module for call in self.current_pass.calls
        )
        if self._inferring and self.current_pass.forwards and not is_other_model:
            self._end_pass()

    @property
    def between_steps(self) -> bool:
        """Say whether nothing has happened since the last step ended."""
        return self.current_pass.began_s is None and self._open_step.began_s is None

    @property
    def _inferring(self) -> bool:
        """Say whether the job counts as inference: it has neither trained nor called `probe.step()`."""
        return not self.training and not self.job_marks_steps

    def _is_evaluation(self, call: CallKind) -> bool:
        """Say whether a forward call in a training job is evaluation, whose time belongs to no step.

        It is if the model has been switched to `eval()`, or runs without gradients when it did not in the last step, as
        a teacher model would have. It is not if it is on a batch that is being trained on, or comes from the training
        loader in the middle of an epoch.
        """
        span, step = self.current_pass, self._open_step
        if span.has_training_call or (call.gradients and call.training):
            return False
        same_iterator = span.loader and self.totals.loader and span.loader.iterator == self.totals.loader.iterator
        continues_training_data = same_iterator and not span.loader_restarted and not self._evaluating
        if continues_training_data and (not step.forwards or step.backward_s):
            return False
        if not call.training and self._training_mode.get(call.model):  # the job has switched it to `eval()`
            return True
        return not call.gradients and call.model not in self._no_grad_models_last_step

    def _starts_pass(self, call: CallKind, is_evaluation: bool) -> bool:
        """Say whether a forward call begins a new pass (the work on one batch), given that the current pass has a call.

        In training it never does. In inference and evaluation it does when the same model is called again, except in
        inference that is fed by a DataLoader, where only a fetch begins a pass. This also notices when inference has
        stopped following its loader.
        """
        span = self.current_pass
        if self._inferring:
            if (
                self._steps_follow_loader
                and self._loader_exhausted
                and span.forwards >= 2 * self._most_forwards_in_pass
            ):
                self._steps_follow_loader = False  # the calls go on long after the loader's last batch
            if self._steps_follow_loader and not self._loader_exhausted:
                return False
            if call.model not in self.totals.steps_by_module and self._calls_only_current_model(span):
                self._steps_follow_loader = False  # the job has moved on to another model
                return True
            if self._steps_follow_loader:
                return False
        elif not self._evaluating:
            return False
        evaluation_has_ended = span.has_evaluation_call and not is_evaluation
        return evaluation_has_ended or any(call.model is earlier.model for earlier in span.calls)

    def _calls_only_current_model(self, span: Span) -> bool:
        """Say whether the current model has run for a few steps, and `span` calls only modules that belong to it."""
        return self.totals.is_established and all(call.model in self.totals.steps_by_module for call in span.calls)

    def _extend_pass(self, began_s: float, ended_s: float) -> Span:
        """Extend the current pass (the work on one batch) to cover a fetch, call or optimizer step, and return it.

        The gap before that activity counts as a pause if it is long, or if the job saved a checkpoint in it. The usual
        gap between two steps is not counted as part of a pause.
        """
        span = self.current_pass
        if self.totals.count and self.last_activity_end_s is not None and not self._evaluating:
            gap_s, starts_step = began_s - self.last_activity_end_s, self.between_steps
            is_long = (  # both in seconds, and compared with the mean duration of a step
                gap_s > self.min_pause_s
                and self.totals.timed_steps
                and gap_s > PAUSE_STEPS * self.totals.sums["timed_s"] / self.totals.timed_steps
            )
            if self.saved_checkpoint or is_long:
                span.paused_s += max(0, gap_s - self._usual_gap_s if starts_step else gap_s)
            elif starts_step:
                self._gaps_before_step_s.append(gap_s)
        if span.began_s is None:
            span.began_s = began_s
        self.last_activity_end_s, self.saved_checkpoint = ended_s, False
        return span

    @property
    def _usual_gap_s(self) -> float:
        """Return the median time between the end of a step and the next step's first activity."""
        return sorted(self._gaps_before_step_s)[len(self._gaps_before_step_s) // 2]

    def _end_pass(self) -> None:
        """End the work on the current batch: discard it if it was evaluation, or else add it to the unfinished step.

        In inference that also ends the step.
        """
        if self._evaluating:
            self.current_pass = Span()
            return
        self._most_forwards_in_pass = max(self._most_forwards_in_pass, self.current_pass.forwards)
        self._move_pass_into_step()
        if self._inferring:
            self._end_step(self._open_step_until_s)

    def _extend_training_pass(self, began_s: float, ended_s: float) -> Span:
        """Extend the current pass (the work on one batch) to cover a backward pass or an optimizer step, and return it.

        The first of these shows that the job trains, so what was counted as inference is discarded. It also notes
        whether each trained model is in `train()` mode, so that a later `eval()` can be recognized.
        """
        if not self.training:
            self.training = True
            if not self.job_marks_steps:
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
            span, self._evaluating = self.current_pass, False
            span.paused_s = max(0, (span.began_s or 0) - self._open_step_until_s - self._usual_gap_s)

    def _move_pass_into_step(self) -> None:
        """Move the current pass (the work on one batch) into the unfinished step, and begin an empty pass.

        The batch's samples and tokens are counted, unless the job trains and this batch was not trained on.
        """
        span, step, self.current_pass = self.current_pass, self._open_step, Span()
        batch = span.main_batch or (None if span.forwards else span.fetched_batch)
        trains_on_batch = span.has_training_call or span.backward_s or span.optimizer_s
        if batch and (trains_on_batch or not self.training):
            self.totals.batches.append(batch)
            span.batch_count, span.samples = 1, batch.size
            if batch.is_tokens and not span.tokens:
                span.tokens = batch.elements
        if span.loader:
            self.totals.loader = span.loader
        self._open_step_until_s = self.last_activity_end_s or 0
        if step.began_s is None:
            self._open_step = span
        else:
            step.include(span)

    def _repeats_last_step(self, step: Span) -> bool:
        """Say whether a step after the warm-up has the same model calls, input sizes and optimizer as the last step."""
        last = self.last_step
        is_same = step.calls == last.calls and step.optimizer is last.optimizer
        return is_same and self.totals.timed_steps > 0 and bool(step.calls)

    def _switch_model_if_new(self) -> bool:
        """Return whether the unfinished step is the first of another model.

        If so, start that model's totals, and move the step's batch and loader over from the previous model's.
        """
        previous_totals, step = self.totals, self._open_step
        if not self.models.switch_if_new(step.models(self.training)):
            return False
        totals = self.totals = self.models.latest
        totals.loader = previous_totals.loader if step.fetches else None
        if step.batch_count:
            totals.batches.append(previous_totals.batches[-1])
        self._undo_open_step_inputs(previous_totals)
        # The new model's steps count from 1, so the last fetch was in step 1 or there has been none.
        self._last_fetch_step = min(self._last_fetch_step, step.fetches, 1)
        return True

    def _end_step(self, ended_s: float, samples: int | None = None, tokens: int | None = None) -> None:
        """End the step in progress, add it to its model's totals, and begin the next.

        Warm-up steps are counted but not timed, and pauses are left out of a step's time. `samples` and `tokens` are
        the job's own counts, where it gave them.
        """
        if not self._repeats_last_step(self._open_step):
            self._switch_model_if_new()
            self.totals.count_step_for_modules(self._open_step.modules(), self._open_step.optimizer)
            self._features = self._open_step.features()
        step, totals, cpu_s = self._open_step, self.totals, self.cpu_s
        sums, loader = totals.sums, totals.loader
        batch = totals.batches[-1] if totals.batches else None
        # The number of gradient accumulation passes: the backward passes before one optimizer's `step()`.
        accumulation = self._fewest_backward_passes or self._backward_passes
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
            totals.timed_steps += 1
            sums["timed_s"] += timed_s
            sums["cpu_s"] += (cpu_s - self._step_began_cpu_s) * (timed_s / wall_s if wall_s else 0)
            sums["samples"] += round(step.samples * counted_share) if samples is None else samples
            sums["tokens"] += round(step.tokens * counted_share) if tokens is None else tokens
            for name in TIMES:
                sums[name] += getattr(step, name)
        self._count_flops(totals.flops, timed_s)
        self.last_step, self._open_step = step, Span()
        self._last_loader_and_batch = loader, batch
        self._no_grad_models_last_step, self._no_grad_models = self._no_grad_models, set()
        self._step_began_s = self._open_step_until_s = ended_s
        self._step_began_cpu_s, self._backward_passes, self._fewest_backward_passes = cpu_s, 0, 0

    def _count_flops(self, flops: FlopEstimator, timed_s: float | None) -> None:
        """Pass the ending step to the FLOP estimator, with its matrix products if they were all observed.

        `timed_s` is the step's duration, or None in the warm-up.
        """
        step = self._open_step
        if self.replays_graphs:
            flops.problem = "the job replays CUDA graphs, whose work gputop cannot see"
        # Step 1 includes whatever ran before the loop began, so its products are not a step's.
        if step.products is None or self.totals.count == 1:
            flops.add_unobserved(self._features, timed_s)
        else:
            flops.add_observed(self._features, sum_products(step.products), timed_s)
        step.products = None
