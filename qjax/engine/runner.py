"""Turns the scheduler's work into arrays, and launches it without waiting for the device."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from jaxtyping import Int32

from pallas_kernels import STRIP, ceil_div, round_up
from qjax.compiling import Threads
from qjax.engine import hosts, packing, steps
from qjax.engine.launches import Launch, Wanted
from qjax.engine.lines import Line
from qjax.engine.masks import allowed_tokens
from qjax.engine.programs import Name, Programs
from qjax.engine.request import Request, ScoringRequest
from qjax.engine.rounds import Lanes
from qjax.engine.scheduler import Slot, Work
from qjax.engine.shapes import Shape
from qjax.engine.steps import SETTINGS
from qjax.model.banks import Room
from qjax.sampling.sampler import Needs
from qjax.sampling.stages import ENDS, GENERATED, IN_PROMPT
from qjax.weights.banks import HostAdapter, slot_contents

_STEP, _FORCED = (list(SETTINGS.names or ()).index(name) for name in ("step", "forced"))


class Runner:
    """Owns what stays on the device. Only the first `num_tokens` ids are ever chosen."""

    def __init__(self, programs: Programs, num_tokens: int) -> None:
        self.programs = programs
        self._num_tokens = num_tokens
        self._rows = rows = programs.capacity.max_num_seqs
        self._tables = np.zeros((len(programs.capacity.pages), rows, programs.width), np.int32)
        # The entry after the last row is for logits that choose nothing.
        self._settings = np.repeat(
            _settings_of(Request(prompt_token_ids=[], max_tokens=1), rows, rows)[None], rows + 1, 0
        )
        self._needs = np.zeros((rows + 1, len(Needs._fields)), np.int32)
        self._launcher = Threads(1, "qjax-launch")
        self._line = Line()
        self.forget()

    def forget(self) -> None:
        """A step that was cut short may have consumed the arrays. The next step makes others."""
        self._line.close()
        self._arrays: dict[str, Any] = {}
        self._reports: dict[int, Any] = {}
        self._seated: dict[int, tuple[Slot, list[int]]] = {}
        self.forget_adapters()

    def forget_adapters(self) -> None:
        self._arrays.pop("banks", None)
        # The slot of each adapter in the banks, by its identity, with the least recently used first.
        self._banked: dict[object, int] = {}

    def with_room(self, work: Work) -> Work:
        if not any(span.slot.request.adapter for span in (*work.singles, *work.chunks)):
            return work
        return work._replace(shape=work.shape._replace(room=self.programs.room))

    def wanted(self, work: Work) -> Wanted:
        slots: list[Slot | None] = [span.slot for span in work.singles]
        counts, forced = [start + 1 - len(slot.request.prompt_token_ids) for slot, start, _ in work.singles], []
        num_top = 0
        for slot, start, stop in work.chunks:
            if isinstance(slot.request, ScoringRequest):
                forced += slot.request.prompt_token_ids[start + 1 : stop + 1]
                num_top = max(num_top, slot.request.top_k)
            else:
                slots.append(slot if stop == len(slot.prefix) else None)
                counts.append(stop - len(slot.request.prompt_token_ids))
        if forced:
            return Wanted([None] * len(forced), [0] * len(forced), forced, num_top)
        return Wanted(
            slots, counts, forced, max([slot.request.sampling.logprobs or 0 for slot in slots if slot], default=0)
        )

    def programs_for(self, work: Work, wanted: Wanted) -> list[Name]:
        adjusts = any(span.slot.request.adjusts for span in work.chunks)
        names: list[Name] = [work.shape, *[self.programs.choice(wanted.num_top)] * (not work.shape.chooses)]
        return [*names, *["tables"] * adjusts, *([work.shape.room] if work.shape.room else [])]

    def launch(self, work: Work, wanted: Wanted) -> Launch:
        arrays, (shape, singles, chunks, _) = self._arrays, work
        if not arrays:
            arrays.update(self.programs.new_arrays())
        words, inputs = packing.blank(self.programs.step(shape).layout)
        rows = [self._seat(span.slot) for span in (*singles, *chunks)]
        inputs["tables"][:, : len(rows)] = self._tables[:, rows, : inputs["tables"].shape[2]]
        inputs["positions"][:] = -1
        inputs["positions"][: len(singles)] = [span.start for span in singles]
        inputs["token_ids"][: len(singles)] = [~row for row in rows[: len(singles)]]
        if shape.has_chunks:
            _lay_out_chunks(inputs, work)
        self._fill_choice(inputs, wanted)
        weights: steps.Weights = self.programs.weights
        if shape.room is not None:
            self._fill_adapters(inputs, work, shape.room)
            weights = self.programs.weights, arrays["banks"]
        launch, program = Launch(work, wanted, int(inputs["branch"])), self.programs[shape]
        if not shape.chooses:
            forward = functools.partial(program, weights, arrays["state"], arrays["pending"], arrays["rows"][0])
            # A launch takes the host nearly as long as the device, so masks are made meanwhile.
            if _has_masks(wanted) and not self.programs.eager:
                launch.forward = self._launcher.submit(forward, self._put(words))
            else:
                arrays["state"], arrays["pending"] = forward(self._put(words))
            return launch
        inputs["counts"][: len(singles)] = [stop - start for _, start, stop in singles]
        if shape.drafts and not work.follows:
            arrays["lanes"] = self._lanes(work)
        run = functools.partial(program, weights, *(arrays[name] for name in _kept(shape)), arrays["bias"])
        if shape.is_guided:
            self._line = Line()
            inputs["line"][:] = self._line.open()
            launch.forward = self._launcher.submit(run, self._put(words))
        else:
            self._keep(launch, run(self._put(words)))
        return launch

    def guide(self, launch: Launch, read: Callable[[Launch], None], gives_way: Callable[[], bool]) -> None:
        """`Launch.guide`. Every earlier token must have reached its request."""
        shape = launch.work.shape.tokens, self._arrays["allowed"][0].shape[1]
        masks = functools.partial(allowed_tokens, shape=shape, num_tokens=self._num_tokens)
        self._keep(launch, launch.guide(self._line, masks, read, gives_way))

    def choose(self, launch: Launch) -> None:
        """Launches the choice of a single step's tokens. Every earlier token must have reached its request."""
        arrays, wanted = self._arrays, launch.wanted
        allowed, num_top = list(arrays["allowed"]), self.programs.choice(wanted.num_top)
        if _has_masks(wanted):
            requests = [None if slot is None else slot.request for slot in wanted.slots]
            allowed[launch.branch] = self._put(allowed_tokens(requests, allowed[launch.branch].shape, self._num_tokens))
        if launch.forward is not None:
            arrays["state"], arrays["pending"] = launch.forward.result()
        if (report := self._reports.pop(num_top, None)) is None:
            report = self._put(np.zeros((1, len(arrays["pending"][0]), 2 + 2 * num_top), np.int32))
        arguments = arrays["pending"], arrays["rows"], report, arrays["bias"], tuple(allowed)
        arrays["rows"], self._reports[num_top] = self.programs[num_top](*arguments)
        launch.report = self._reports[num_top]
        self._reports[num_top].copy_to_host_async()

    def _keep(self, launch: Launch, results: tuple[Any, ...]) -> None:
        self._arrays.update(zip(_kept(launch.work.shape), results[:-1], strict=True))
        launch.report = results[-1]
        results[-1].copy_to_host_async()

    def _seat(self, slot: Slot) -> int:
        """Brings a slot's row up to date."""
        row, request = slot.row, slot.request
        seated, listed = self._seated.get(row, (None, []))
        if seated is not slot:
            listed = [0] * len(slot.holdings)
            self._seated[row] = slot, listed
            self._settings[row], self._needs[row] = _settings_of(request, row, self._rows), _needs_of(request)
            if request.adjusts:
                self._set_tables(slot)
        for pool, holding in enumerate(slot.holdings):
            if (start := listed[pool]) < len(holding.pages):
                self._tables[pool, row, start : len(holding.pages)], listed[pool] = (
                    holding.pages[start:],
                    len(holding.pages),
                )
        return row

    def _lanes(self, work: Work) -> Lanes:
        recent, position = (np.full(each.shape, -1, np.int32) for each in self.programs.lane_types(work.shape))
        for lane, (slot, start, _) in enumerate(work.singles):
            latest = slot.outlook.latest(recent.shape[1])
            recent[lane, -len(latest) :], position[lane] = latest, start
        return self._put(recent), self._put(position)

    def _set_tables(self, slot: Slot) -> None:
        request, arrays = slot.request, self._arrays
        words = np.zeros(2 * arrays["bias"].shape[1] + 1, np.int32)
        (history, bias), words[-1] = words[:-1].reshape(2, -1), slot.row
        history[request.prompt_token_ids] = IN_PROMPT
        history[[each for each in request.end_token_ids if each < len(history)]] |= ENDS
        np.add.at(history, request.token_ids, GENERATED)
        bias.view(np.float32)[list(request.sampling.logit_bias)] = list(request.sampling.logit_bias.values())
        last, histories = arrays["rows"]
        histories, arrays["bias"] = self.programs["tables"](histories, arrays["bias"], self._put(words))
        arrays["rows"] = last, histories

    def _fill_adapters(self, inputs: dict[str, np.ndarray], work: Work, room: Room) -> None:
        """Gives a slot to each of the step's adapters. The device ends earlier steps before it overwrites one."""
        arrays, banked = self._arrays, self._banked
        if "banks" not in arrays:
            arrays["banks"] = self.programs.new_banks(room)
        adapters = [span.slot.request.adapter for span in (*work.singles, *work.chunks)]
        needed: dict[object, HostAdapter] = {each.identity: each for each in adapters if each}
        banked |= {identity: banked.pop(identity) for identity in needed if identity in banked}
        for identity, adapter in needed.items():
            if identity not in banked:
                slot = len(banked) if len(banked) < room.slots else banked.pop(next(iter(banked)))
                contents = slot_contents(self.programs.model, adapter, room.rank)
                (arrays["banks"],) = self.programs[room](arrays["banks"], contents, self._put(np.array(slot, np.int32)))
                banked[identity] = slot
        choices = np.array([banked[each.identity] + 1 if each else 0 for each in adapters] + [0])
        if work.shape.has_chunks:  # A strip of -1 takes the last of the choices.
            inputs["adapters"][:] = choices[inputs["strips"]].repeat(STRIP)
        inputs["adapters"][: len(work.singles)] = choices[: len(work.singles)]

    def _fill_choice(self, inputs: dict[str, np.ndarray], wanted: Wanted) -> None:
        rows, count = np.full(len(inputs["settings"]), self._rows), len(wanted.slots)
        rows[:count] = [self._rows if slot is None else slot.row for slot in wanted.slots]
        inputs["settings"][:] = self._settings[rows]
        inputs["settings"][:count, _STEP] = wanted.steps
        inputs["settings"][: len(wanted.forced), _FORCED] = wanted.forced
        inputs["needs"][:] = self._needs[rows[:count]].max(axis=0, initial=0) | np.array(
            Needs(ranks=wanted.num_top > 0)
        )
        inputs["is_greedy"][...], inputs["num_tokens"][...] = not inputs["needs"].any(), self._num_tokens
        sizes = self.programs.capacity.shapes.choices
        inputs["branch"][...] = len(sizes) if wanted.forced else sum(size < count for size in sizes)

    def _put(self, array: np.ndarray) -> Any:
        return hosts.for_a_call(array, self.programs.placement)


def _kept(shape: Shape) -> tuple[str, ...]:
    return ("state", "rows", "lanes") if shape.drafts else ("state", "rows")


def _has_masks(wanted: Wanted) -> bool:
    return any(slot and slot.request.constraint for slot in wanted.slots)


def _lay_out_chunks(inputs: dict[str, np.ndarray], work: Work) -> None:
    wanted, place = list(range(len(work.singles))), round_up(len(work.singles), STRIP)
    inputs["strips"][:] = -1
    for sequence, (slot, start, stop) in enumerate(work.chunks, len(work.singles)):
        end = place + stop - start
        inputs["token_ids"][place:end], inputs["positions"][place:end] = slot.prefix[start:stop], np.arange(start, stop)
        if "following" in inputs:
            following = slot.prefix[start + 1 : stop + 1]
            inputs["following"][place : place + len(following)] = following
        inputs["strips"][place // STRIP : ceil_div(end, STRIP)] = sequence
        wanted += range(place if slot.is_scored else end - 1, end)
        place = round_up(end, STRIP)
    inputs["wanted"][: len(wanted)] = wanted


def _settings_of(request: Request, row: int, rows: int) -> Int32[np.ndarray, " fields"]:
    own, table = request.sampling, row if request.adjusts else rows
    floats = own.temperature, own.top_p, own.min_p, own.repetition_penalty, own.presence_penalty, own.frequency_penalty
    return np.array([(*floats, *request.key, own.top_k, request.min_tokens, table, row, 0, -1)], SETTINGS).view(
        np.int32
    )


def _needs_of(request: Request) -> Needs:
    own, masks = request.sampling, request.constraint is not None
    return Needs(request.adjusts, masks, own.truncates, own.temperature > 0, own.logprobs is not None)
