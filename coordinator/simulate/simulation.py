"""A fleet in virtual time: the production scheduler and index in front of the worker's batch scheduler."""

from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count

from msgspec.structs import replace

from coordinator.conductor.state import ConductorState
from coordinator.config.schema import Health, Scheduling
from coordinator.core.fleet import EngineLoad, EventSource, Instance, Rank, RankId
from coordinator.core.placement import Outcome, Placement, PlacementRequest, PromptKeys, Refusal, Slice
from coordinator.scheduler.policies.base import Policy
from coordinator.simulate.agents import Agents, ClosedLoop, LoopSummary
from coordinator.simulate.clock import Clock
from coordinator.simulate.engine import RankSpec, SimulatedRank, TokenReport
from coordinator.simulate.summary import Answer
from coordinator.simulate.trace import TraceRequest
from engine_adapters.events import Event

MODEL = "model"
PROGRESS_STEP = 100
REPORT_SECONDS = Health().interval_seconds


@dataclass(frozen=True, slots=True)
class Scenario:
    """A fleet and the scheduler's settings."""

    ranks: Sequence[RankSpec]
    block_tokens: int
    scheduling: Scheduling = Scheduling()  # noqa: RUF009 (it is frozen)
    round_trip_seconds: float = 0.004
    streamed: bool = True
    policy: Policy | None = None
    """Stands in for the one that `scheduling` names."""


@dataclass(slots=True)
class SimulatedRequest:
    """One try of a request, and what has become of it."""

    request: TraceRequest
    agent: int | None = None
    placement: Placement | None = None
    cached_tokens: int = 0
    first_token_at: float = 0.0


class Simulation:
    """Plays the front end between a trace, the conductor's state and the modelled ranks."""

    def __init__(self, scenario: Scenario, progress: Callable[[int], None] | None = None) -> None:
        """`progress` is told of each further batch of finished requests."""
        self.clock = Clock()
        self.state = ConductorState(scenario.scheduling, scenario.policy)
        self.scheduler = self.state.scheduler
        self.engines: dict[RankId, SimulatedRank] = {}
        self.answers: dict[int, Answer] = {}
        self.jobs: list[SimulatedRequest] = []
        self._scenario = scenario
        self._progress = progress
        self.instances: list[Instance] = []
        self._hop_seconds = scenario.round_trip_seconds / 2
        self._slices: dict[int, tuple[int, Slice]] = {}
        """The request of each open slice. Slices have negative numbers on the ranks."""
        self._slice_numbers = count(-1, -1)
        self._agents: Agents | None = None
        self._reporting = False
        self.add_ranks(scenario.ranks)

    def add_ranks(self, specs: Sequence[RankSpec]) -> None:
        block_tokens = self._scenario.block_tokens
        for spec in specs:
            name = f"{spec.role}-{len(self.engines)}"
            self.engines[name, 0] = SimulatedRank(spec, block_tokens, self.clock, partial(self._stepped, (name, 0)))
            self.instances.append(
                Instance(
                    id=name,
                    url=name,
                    model=MODEL,
                    ranks=(Rank(0, 0, EventSource(name)),),
                    block_size=block_tokens,
                    engine="npu_worker",
                    role=spec.role,
                    capacity_tokens=spec.cache_blocks * block_tokens,
                )
            )
        self._set_fleet(self.instances)

    def drain(self, name: str) -> None:
        self._set_fleet([replace(each, state="draining") if each.id == name else each for each in self.instances])

    def remove_drained(self) -> None:
        def is_drained(instance: Instance) -> bool:
            load = self.scheduler.rank_load((instance.id, 0), self.clock.now)
            return instance.state == "draining" and not load.in_flight

        if any(map(is_drained, self.instances)):
            self._set_fleet([each for each in self.instances if not is_drained(each)])

    def _set_fleet(self, instances: list[Instance]) -> None:
        self.instances = instances
        self.state.set_fleet(instances, self.clock.now)
        self._poll()

    def run(self, requests: Sequence[TraceRequest]) -> list[Answer]:
        """Sends each request at its arrival time. Those that are refused, or fit no cache, get no answer."""
        room = self._room_tokens()
        for request in requests:
            if request.prompt_tokens < room:
                self.clock.at(request.arrival_seconds + self._hop_seconds / 2, self._arrive, len(self.jobs))
            self.jobs.append(SimulatedRequest(request))
        self.clock.run()
        return list(self.answers.values())

    def run_agents(self, requests: Sequence[TraceRequest], loop: ClosedLoop) -> LoopSummary:
        """Has agents play the trace's conversations in a closed loop, without the turns that fit no cache."""
        room = self._room_tokens()
        agents = self._agents = Agents([each for each in requests if each.prompt_tokens < room], loop)
        for agent, start in enumerate(agents.starts):
            self.clock.at(start, self._take_turn, agents, agent)
        self.clock.run(until=loop.end_seconds)
        return agents.summary()

    def _room_tokens(self) -> int:
        return min(spec.cache_blocks for spec in self._scenario.ranks) * self._scenario.block_tokens

    def _take_turn(self, agents: Agents, agent: int) -> None:
        self.clock.after(self._hop_seconds / 2, self._arrive, len(self.jobs))
        self.jobs.append(SimulatedRequest(agents.turn(agent, self.clock.now), agent))

    def _arrive(self, number: int) -> None:
        request, block_tokens = self.jobs[number].request, self._scenario.block_tokens
        hashes = array("Q", request.blocks[: request.prompt_tokens // block_tokens]).tobytes()
        keys = PromptKeys("", block_tokens, request.prompt_tokens, hashes)
        wanted = PlacementRequest(
            MODEL,
            request.prompt_tokens,
            (keys,),
            streamed=self._scenario.streamed,
            max_output_tokens=request.output_tokens,
            sliceable=True,
            team=request.team,
        )
        if answer := self.scheduler.place(number, wanted, self.clock.now):
            self._send(number, answer)
        self._poll()
        if not self._reporting:
            self._reporting = True
            self.clock.after(REPORT_SECONDS - self.clock.now % REPORT_SECONDS, self._read_loads)

    def _read_loads(self) -> None:
        """As the supervisor does, so that the scheduler learns each rank's limits. It pauses while all are idle."""
        loads = [EngineLoad(name, dp_rank, *engine.load()) for (name, dp_rank), engine in self.engines.items()]
        self.clock.after(self._hop_seconds, self._report_loads, loads)
        self._reporting = bool(self.scheduler.queue_length) or any(load.running or load.waiting for load in loads)
        if self._reporting:
            self.clock.after(REPORT_SECONDS, self._read_loads)

    def _report_loads(self, loads: list[EngineLoad]) -> None:
        self.scheduler.report_load(loads, self.clock.now)
        self._poll()

    def _send(self, number: int, answer: Placement | Refusal | Slice) -> None:
        job = self.jobs[number]
        if isinstance(answer, Placement):
            job.placement = answer
            output_tokens = 1 if answer.decode_rank else job.request.output_tokens
            submit = self.engines[answer.rank].submit
            self.clock.after(self._hop_seconds, submit, number, job.request, output_tokens, False)
        elif isinstance(answer, Slice):
            slice_number = next(self._slice_numbers)
            self._slices[slice_number] = number, answer
            head = job.request._replace(prompt_tokens=answer.tokens)
            self.clock.after(self._hop_seconds, self.engines[answer.rank].submit, slice_number, head, 1, False)
        elif self._agents and job.agent is not None:
            self.clock.at(self._agents.refused(job.agent, self.clock.now), self._take_turn, self._agents, job.agent)

    def _poll(self, timer: float | None = None) -> None:
        if timer is not None:
            self.state.timer_fired(timer)
        for number, answer in self.scheduler.poll(self.clock.now):
            assert isinstance(number, int)
            self._send(number, answer)
        if (when := self.state.new_timer()) is not None:
            self.clock.at(when, self._poll, when)

    def _stepped(self, rank: RankId, events: list[Event], news: list[TokenReport]) -> None:
        self.clock.after(self._hop_seconds, self._hear, rank, events, news)

    def _hear(self, rank: RankId, events: list[Event], news: list[TokenReport]) -> None:
        now = self.clock.now
        if events:
            self.state.apply_events(rank, events, now)
        for number, cached_tokens, output_tokens, finished in news:
            if number in self._slices:
                self.scheduler.slice_done(*self._slices.pop(number), Outcome(True, cached_tokens, 1), now)
                continue
            job = self.jobs[number]
            assert job.placement is not None
            decode_rank = job.placement.decode_rank
            if rank == job.placement.rank and output_tokens == 1:
                job.cached_tokens = cached_tokens
                if self._scenario.streamed or decode_rank:
                    self.scheduler.prefill_done(number, now)
                if decode_rank:
                    submit = self.engines[decode_rank].submit
                    self.clock.after(self._hop_seconds, submit, number, job.request, job.request.output_tokens, True)
                    continue
            if output_tokens == 1:
                job.first_token_at = now
                if self._agents and job.agent is not None:
                    self._agents.first_token(job.agent, now)
            if finished:
                self._finish(number, output_tokens)
        self._poll()

    def _finish(self, number: int, output_tokens: int) -> None:
        job, now = self.jobs[number], self.clock.now
        self.scheduler.release(number, Outcome(True, job.cached_tokens, output_tokens), now)
        self.answers[number] = Answer(
            job.request.prompt_tokens,
            max(job.cached_tokens - (job.placement.sliced_tokens if job.placement else 0), 0),
            job.first_token_at - job.request.arrival_seconds + self._hop_seconds / 2,
            (now - job.first_token_at) / (output_tokens - 1) if output_tokens > 1 else None,
        )
        if self._agents and job.agent is not None:
            next_turn_at = self._agents.finished(job.agent, self.answers[number], now)
            self.clock.at(next_turn_at, self._take_turn, self._agents, job.agent)
        if self._progress and len(self.answers) % PROGRESS_STEP == 0:
            self._progress(PROGRESS_STEP)
