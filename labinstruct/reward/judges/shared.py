"""Share one copy of a local judge among the processes of a node.

The node's first process is the host. It loads the judge, and answers its guests over a Unix socket.
The socket lies in a private folder, needs a key, and is removed as soon as all have connected.
"""

import logging
import os
import secrets
import socket
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Client, Connection, Listener, Pipe, wait
from tempfile import TemporaryDirectory
from threading import Lock, Thread

from labinstruct.data.task import Task
from labinstruct.distributed.world import World
from labinstruct.errors import RunStopped
from labinstruct.liveness import waiting, working
from labinstruct.reward.judges import Identity, Judge
from labinstruct.reward.judges.settings import JudgeSettings
from labinstruct.reward.verdicts import Answer, JudgeError
from labinstruct.video.sampling import Frames

logger = logging.getLogger(__name__)

SOCKETS = "/tmp"  # not TMPDIR, because a socket's path may have only about 100 bytes
HOST = "The process that holds this node's judge"


@dataclass(frozen=True)
class Invitation:
    node: str
    identity: Identity
    address: str
    key: bytes = field(repr=False)


@contextmanager
def open_judge(settings: JudgeSettings, world: World) -> Iterator[Judge]:
    """Open the judge of a job. All ranks must enter this together, and leave it together."""
    if world.size == 1 or not settings.has_own_device:
        yield settings.open()
        return
    # torchrun numbers the nodes too, which tells apart containers that have the same name.
    node = f"{socket.gethostname()} {os.environ.get('GROUP_RANK', '')}"
    processes = world.gather([(node, os.getpid())])
    host, *guests = (process for where, process in processes if where == node)
    if host == os.getpid():
        judge = settings.open()
        with _serving(judge, _invite(judge.identity, len(guests), node, world)):
            yield judge
    else:
        [invitation] = (each for each in world.gather(list[Invitation]()) if each.node == node)
        with _reaching_the_host():
            connection = Client(invitation.address, authkey=invitation.key)
        with connection:
            world.gather([])
            yield GuestJudge(invitation.identity, connection)


class GuestJudge:
    """Passes each video to the host, one at a time, as the local judge takes them."""

    def __init__(self, identity: Identity, connection: Connection) -> None:
        self.identity = identity
        self._connection = connection
        self._one_video_at_a_time = Lock()

    def answer(self, task: Task, frames: Frames) -> list[Answer]:
        with self._one_video_at_a_time, _reaching_the_host():
            self._connection.send((task, frames))
            reply: list[Answer] | Exception = self._connection.recv()
        if isinstance(reply, Exception):
            raise reply
        return reply


@contextmanager
def _reaching_the_host() -> Iterator[None]:
    """The loss of the host is no JudgeError, because it is not the fault of one video."""
    try:
        with waiting():
            yield
    except (EOFError, OSError) as error:
        raise RunStopped(
            f"{HOST} has ended (see its error), or cannot be reached: {error!r}."
        ) from None


def _invite(identity: Identity, guests: int, node: str, world: World) -> list[Connection]:
    connections: list[Connection] = []
    key = secrets.token_bytes(32)
    with ExitStack() as stack:
        folder = stack.enter_context(TemporaryDirectory(prefix="labinstruct-", dir=SOCKETS))
        address = f"{folder}/judge"
        listener = stack.enter_context(Listener(address, backlog=guests, authkey=key))
        # Only a collective notices a guest that has died, so another thread accepts them.
        accepted = (listener.accept() for _ in range(guests))
        accepting = Thread(target=connections.extend, args=(accepted,), daemon=True)
        accepting.start()
        world.gather([Invitation(node, identity, address, key)])
        world.gather([])  # every guest has connected
        accepting.join()
    return connections


@contextmanager
def _serving(judge: Judge, guests: Sequence[Connection]) -> Iterator[None]:
    """Answer until the last guest has left. After an error, only finish the answers begun."""
    stopped, running = Pipe(duplex=False)
    threads = [Thread(target=_serve, args=(judge, guest, stopped), daemon=True) for guest in guests]
    with stopped:
        try:
            for thread in threads:
                thread.start()
            yield
            with waiting():
                for thread in threads:
                    thread.join()
        finally:
            running.close()  # the guests may be in a collective, and would never leave
            for thread in filter(Thread.is_alive, threads):
                thread.join()


def _serve(judge: Judge, guest: Connection, stopped: Connection) -> None:
    with guest, suppress(EOFError, OSError):  # the guest has left
        while stopped not in wait([guest, stopped]):
            guest.send(_reply(judge, *guest.recv()))


def _reply(judge: Judge, task: Task, frames: Frames) -> list[Answer] | Exception:
    try:
        with working():
            return judge.answer(task, frames)
    except JudgeError as error:
        return error
    except Exception as error:  # such as a lack of memory, which also ends a job without a host
        logger.exception(f"The judge failed on another process's video of {task.id}.")
        return RunStopped(f"{HOST} reports {type(error).__name__}: {error}")
