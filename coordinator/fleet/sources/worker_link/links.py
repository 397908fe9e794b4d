"""A worker is a member of the fleet for as long as its link is open."""

import asyncio
import logging

from coordinator.config.urls import url_host
from coordinator.fleet.member import Member, Wanted
from coordinator.fleet.membership import Conflict, Membership
from coordinator.fleet.sources.worker_link.ports import LinkPorts
from engine_adapters.discovery.addresses import is_loopback
from engine_adapters.npu_worker.link import frames
from engine_adapters.npu_worker.link.frames import Drain, Frame, LinkError, Receive, Refused, Register, Registered, Send
from engine_adapters.npu_worker.link.tunnel import Tunnel

log = logging.getLogger(__name__)

SOURCE = "link"
_DRAIN_CHECK_SECONDS = 0.05


class WorkerLinks:
    """The open links of workers that dialled in, by worker name."""

    def __init__(self, membership: Membership) -> None:
        self._membership = membership
        self._links: dict[str, _Link] = {}

    async def serve(self, send: Send, receive: Receive, address: str) -> None:
        """Runs an authenticated link to its end. `send` and `receive` raise OSError once the socket has closed."""
        link = _Link(self._membership)
        worker = None
        try:
            try:
                worker = await _registration(receive)
                # The same name again means that the worker has given up a link whose death we have not yet seen.
                if stale := self._links.get(worker.name):
                    stale.close()
                self._links[worker.name] = link
                member = await link.join(worker)
            except (LinkError, Conflict, OSError) as error:
                await send(frames.encode([Refused(str(error))]))
                raise
            log.info("%s linked from %s", member.id, address)
            await send(frames.encode([Registered(member.id)]))
            await link.run(send, receive)
            log.info("%s has left", member.id)
        except (LinkError, Conflict, OSError) as error:
            log.warning("the link of %s ended: %s", link.member.id if link.member else address, error)
        finally:
            link.close()
            if worker is not None and self._links.get(worker.name) is link:
                del self._links[worker.name]


class _Link:
    def __init__(self, membership: Membership) -> None:
        self.member: Member | None = None
        self._membership = membership
        self._tunnel = Tunnel(self._on_frame)
        self._ports = LinkPorts(self._tunnel)
        self._leaving = asyncio.Event()
        self._closed = False

    async def join(self, worker: Register) -> Member:
        conductors = self._membership.config.conductor.urls
        local = all(is_loopback(url_host(url)) for url in conductors)
        if worker.event_ranks and not local:
            log.warning("a conductor on another host cannot follow a linked worker's events; its index is approximate")
        instance = await self._ports.open(worker, with_events=local)
        if self._closed:
            raise LinkError("a newer link has the same name")
        lost = self._membership.lost
        is_back = instance.id in lost
        self.member = self._membership.add(SOURCE, Wanted(instance))
        # A restarted worker has a new name, and takes the place of one that was lost on its host.
        if not is_back and (same_host := [name for name in lost if _host_in(name) == _host_in(self.member.id)]):
            del lost[same_host[0]]
        return self.member

    async def run(self, send: Send, receive: Receive) -> None:
        """Returns when the worker has drained or has been replaced, and raises if the link breaks."""
        tasks = [asyncio.create_task(job) for job in (self._tunnel.run(send, receive), self._left())]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                task.result()
        finally:
            for task in tasks:
                task.cancel()

    def close(self) -> None:
        """Breaking the connections is what makes front ends continue their requests elsewhere."""
        self._closed = True
        self._leaving.set()
        self._ports.close()
        self._tunnel.close()
        if member := self._current_member():
            self._membership.remove(member)

    async def _left(self) -> None:
        await self._leaving.wait()
        while self._current_member():
            await asyncio.sleep(_DRAIN_CHECK_SECONDS)

    def _on_frame(self, frame: Frame) -> None:
        if not isinstance(frame, Drain):
            raise LinkError(f"the worker sent an unexpected {type(frame).__name__}")
        self._leaving.set()
        if member := self._current_member():
            self._membership.drain(member)

    def _current_member(self) -> Member | None:
        """An operator may have removed the instance, or given its id to another, while the link stayed open."""
        member = self.member
        return member if member and self._membership.members.get(member.id) is member else None


def _host_in(instance_id: str) -> str:
    """A worker names itself after its host, with a random ending."""
    return instance_id.rpartition("-")[0]


async def _registration(receive: Receive) -> Register:
    try:
        message = await asyncio.wait_for(receive(), frames.REGISTER_SECONDS)
    except TimeoutError:
        raise LinkError(f"no registration came in {frames.REGISTER_SECONDS:g} s") from None
    match frames.decode(message):
        case [Register(version) as worker]:
            if version != frames.VERSION:
                raise LinkError(f"the coordinator speaks link version {frames.VERSION}, and the worker {version}")
            return worker
    raise LinkError("the first message must be a registration")
