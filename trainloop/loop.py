"""The loop: epochs, passes and steps, and what may happen between two steps."""

from __future__ import annotations

from typing import Any

from trainloop import lockstep
from trainloop.hooks import PhaseHooks, report_exception, run_callbacks
from trainloop.interruption import Interruption
from trainloop.planning import PassPlan, plan_pass, plan_run, replan
from trainloop.state import NO_BATCH, ActivePhase, PhaseState, Requests, Result, State
from trainloop.utils import distributed, loaders, modes
from trainloop.utils.progress import Progress


class Loop:
    """One call of an entry point."""

    def __init__(self, state: State, unit: Any) -> None:
        self.state, self.unit = state, unit
        self.hooks = {phase: PhaseHooks(state, unit, phase) for phase in state.phases}
        self.several_ranks = distributed.world_size() > 1
        self._after_epoch_is_due = False

    def run(self) -> Result:
        """Run to the end, or to a stop or a suspension."""
        state = self.state
        with state.exit_stack:
            for phase in state.phases.values():
                state.exit_stack.callback(phase.feed.release)
                if phase is not state.train_state:
                    state.exit_stack.enter_context(loaders.each_sample_once(phase.dataloader))
                    state.exit_stack.callback(phase.logbook.discard)
                    phase.progress.num_steps_completed_in_epoch = 0
            try:
                plan_run(state)
                if state.train_state:
                    self._train(state.train_state)
                else:
                    self._evaluate(state.active_state)
            except BaseException as error:
                report_exception(state, self.unit, error)
                raise
        return Result(state.metrics, state.history, state.stop_reason or "completed")

    def _train(self, phase: PhaseState) -> None:
        state, unit = self.state, self.unit
        unit._prepare_training(state)
        with modes.mode(unit.tracked_modules().values(), training=True):
            self._start_training()
            try:
                self._run_epochs(phase)
            except BaseException:
                unit._interruption = Interruption.of(state, clean=False, after_epoch_is_due=self._after_epoch_is_due)
                raise
            self.hooks[phase.phase].run("end")

    def _start_training(self) -> None:
        state, unit = self.state, self.unit
        self.hooks[ActivePhase.TRAIN].run_unit("start")
        run_callbacks(state, unit, "on_restore")
        plan_run(state)
        left, unit._interruption = unit._interruption, None
        if left and not state.resumed and left.steps == state.position.steps:
            left.take_up(state)
            self._after_epoch_is_due = left.after_epoch_is_due
        run_callbacks(state, unit, "on_train_start")
        while state._after_start:
            state._after_start.pop(0)()
        unit._begin_training(state)

    def _run_epochs(self, phase: PhaseState) -> None:
        state = self.state
        self._catch_up()
        while not self._reason_to_end():
            if not self._run_pass(phase):
                state.stop_reason = state.granted.suspend
                self.unit._interruption = Interruption.of(state, clean=True, after_epoch_is_due=False)
                return
            self._catch_up()
            if state.granted.stop or state.schedule.stop_reason(state.position) or self._at_boundary():
                self._save(always=bool(self._reason_to_end()))
        state.stop_reason = self._reason_to_end()

    def _catch_up(self) -> None:
        """All that is due between two epochs."""
        self._evaluate_if_owed()
        if self._after_epoch_is_due:
            self._after_epoch_is_due = False
            self.unit._after_epoch(self.state)
        self._agree()

    def _evaluate(self, phase: PhaseState) -> None:
        """One evaluation or prediction, alone or in the middle of training."""
        state, hooks = self.state, self.hooks[phase.phase]
        interrupted, state.active_state, phase.results = state.active_state, phase, None
        account = phase.pace.open()
        with modes.mode(self.unit.tracked_modules().values(), training=False):
            hooks.run("start")
            self._run_pass(phase)
            if not state.train_state:
                state.stop_reason = "completed" if phase.complete else state.granted.stop or state.granted.suspend
            hooks.run("end")
        state.stopwatch.switch(account)
        state.active_state = interrupted

    def _run_pass(self, phase: PhaseState) -> bool:
        """One pass of any phase. Returns False if it was suspended, and is still open."""
        state, hooks, progress = self.state, self.hooks[phase.phase], phase.progress
        training = phase is state.train_state
        phase.results, phase.complete = None, False
        if training:
            phase.pace.open()
        if progress.num_steps_completed_in_epoch == 0:
            hooks.run("epoch_start")
        if not phase.feed.place.is_open:
            phase.feed.open(progress.num_epochs_completed, progress.num_steps_completed_in_epoch)

        phase.complete = self._run_steps(phase, plan_pass(state, phase))
        if not (phase.complete or state.granted.stop):
            return False

        phase.pace.last_step_done()
        if training:
            self.unit._finish_epoch(state)
        else:
            state._evaluations += 1
        steps = phase.steps_in_last_pass = progress.num_steps_completed_in_epoch
        progress.increment_epoch()
        phase.feed.close(steps)
        self._after_epoch_is_due |= training
        replan(state)
        if training and phase.complete and steps == 0 and phase.max_steps_per_epoch != 0:
            where = " on some rank" if self.several_ranks else ""
            raise ValueError(
                f"train_dataloader gave no batch{where}. Check that it has data and is not a used-up generator, and "
                "that drop_last does not drop its only batch."
            )
        if self.several_ranks:
            lockstep.check_data_is_split(phase)
        state._close_pass(phase, getattr(self.unit, "train_progress", Progress()))
        hooks.run("epoch_end")
        return True

    def _run_steps(self, phase: PhaseState, plan: PassPlan) -> bool:
        """Returns whether the pass reached the end of its data or a limit."""
        state, unit, progress, feed = self.state, self.unit, phase.progress, phase.feed
        hooks = self.hooks[phase.phase]
        fetch, step = hooks.fetch, hooks.step
        before_fetch, before_step, after_step = hooks.before_fetch, hooks.before_step, hooks.after_step
        ranks = lockstep.for_pass(phase, unit.tracked_modules().values()) if self.several_ranks else None
        limit, next_evaluation = plan
        first = True
        if self._agree().stop:
            return False

        while progress.num_steps_completed_in_epoch < limit:
            for hook in before_fetch:
                hook(state, unit)
            try:
                data = fetch()
            except StopIteration:
                break
            if ranks:
                if data is feed and feed.peek() is None:
                    break
                if not ranks.begin_step():
                    return True
            state._batch, state._weight = data, -1.0
            for hook in before_step:
                hook(state, unit)
            try:
                phase.step_output = step(state, data)
            except StopIteration as error:
                if data is feed and feed.place.exhausted:
                    state._batch = NO_BATCH
                    return True
                raise RuntimeError(
                    f"{phase.phase}_step raised StopIteration. To end the run from a step, call state.stop()."
                ) from error
            progress.num_steps_completed += 1
            progress.num_steps_completed_in_epoch += 1
            if first:
                first = False
                phase.pace.first_step_done()
            for hook in after_step:
                hook(state, unit)
            state._batch, phase.step_output = NO_BATCH, None

            if ranks or state._pending or progress.num_steps_completed == next_evaluation:
                if ranks:
                    ranks.end_step()
                if evaluates := progress.num_steps_completed == next_evaluation:
                    self._evaluate_if_owed()
                    next_evaluation = state.schedule.next_evaluation_step(state.position)
                if not self._keep_going(phase, evaluated=evaluates):
                    return False
        return ranks.ran_out(lambda: self._keep_going(phase)) if ranks else True

    def _keep_going(self, phase: PhaseState, *, evaluated: bool = False) -> bool:
        """Take up the requests of all ranks after a step. Returns whether the pass goes on."""
        state, granted = self.state, self._agree()
        if granted.stop:
            return False
        if phase is not state.train_state:
            # An evaluation inside training is finished first, and the suspension follows it.
            return bool(state.train_state) or not granted.suspend
        # After an epoch's last step a save waits for the epoch's hooks and evaluation, unless a score depends on it.
        waits = phase.progress.num_steps_completed_in_epoch == phase.last_step and not evaluated
        if (granted.saves or granted.suspend) and not waits and self._at_boundary():
            suspending = bool(granted.suspend)
            self._save(always=suspending)
            return not suspending
        return True

    def _evaluate_if_owed(self) -> None:
        state = self.state
        while state.eval_state and state.schedule.evaluations_owed(state.position) and not self._agree().stop:
            self._evaluate(state.eval_state)

    def _save(self, *, always: bool) -> None:
        granted = self.state.granted
        if always:
            granted.saves.add("")
        if granted.saves:
            run_callbacks(self.state, self.unit, "on_save")
            granted.saves.clear()

    def _reason_to_end(self) -> str | None:
        state = self.state
        suspend = state.granted.suspend if state.granted.suspend and self._at_boundary() else None
        return state.granted.stop or state.schedule.stop_reason(state.position) or suspend

    def _at_boundary(self) -> bool:
        return not distributed.all_sum([not self.unit.at_update_boundary()])[0]

    def _agree(self) -> Requests:
        """Grant what any rank has asked for. The loop acts on that alone: a signal can ask at any moment."""
        state, granted = self.state, self.state.granted
        state._pending = False
        asked = Requests(state.asked.stop, state.asked.suspend, state.asked.saves.copy())
        state.asked.saves -= asked.saves
        if distributed.all_sum([bool(asked.stop or asked.suspend or asked.saves)])[0]:
            for each in distributed.all_gather(asked):
                granted.stop, granted.suspend = granted.stop or each.stop, granted.suspend or each.suspend
                granted.saves |= each.saves
        if granted.stop or granted.suspend or granted.saves:
            state._pending = True
        return granted
