"""How the threads of a kernel share out its tasks.

Each thread owns a run of the tasks, and helps the others once it is through. So a table meets the same thread in
lookup and update, step after step, and its hot rows stay in that core's cache.
"""

from __future__ import annotations

from typing import Any

from trainloop.embedding.memory import CACHE_LINE
from trainloop.embedding.native import TEAM, inlined
from trainloop.embedding.pointers import call_address, record, take_ticket

_TEAM, _TEAM_SIZE = TEAM.dtype, TEAM.dtype.itemsize


@inlined
def join_team(team_address: int) -> Any:
    """This thread's number, the size of the team, and the address of the kernel's own arguments."""
    team = record(team_address, _TEAM, 0)
    number = call_address(team.thread_number) if team.thread_number else take_ticket(team_address)
    return number, team.size, team_address + _TEAM_SIZE + team.size * CACHE_LINE


@inlined
def next_task(team_address: int, thread: int, helped: int, tasks: int, backwards: bool) -> Any:
    """A task that no other thread gets, or -1; and how many threads' runs are used up, to pass in next time."""
    size = record(team_address, _TEAM, 0).size
    for step in range(helped, size):
        owner = (thread + step) % size
        start, stop = tasks * owner // size, tasks * (owner + 1) // size
        ticket = take_ticket(team_address + _TEAM_SIZE + owner * CACHE_LINE)
        if ticket < stop - start:
            return stop - 1 - ticket if backwards else start + ticket, step
    return -1, size
