"""Running a kernel's shares on XLA's own threads. Those spin between operations, and would hold back any others.

Each share goes to whoever claims it first, the caller included, so a busy pool delays nothing and cannot deadlock.
A helper that comes late finds nothing to claim, and touches only the team's record, which the last to leave frees.
"""

from collections.abc import Callable

from llvmlite import ir

from jaxmlr._backends.cpu.code import INT32, POINTER, Code, Value, Variable

# Positions, in words, within the structures of XLA's ffi/api/c_api.h; see `native.py`.
_FRAME_API, _FRAME_CONTEXT, _API_DESTROY_ERROR, _API_SCHEDULE = 2, 3, 8, 17
_FRAME, _SHARES, _CLAIMED, _DONE, _MEMBERS = range(5)  # the words of the team's record


def emit_member(code: Code, work: Callable[[Value, Value], None]) -> None:
    """Claim shares and `work(frame, share)` on them. The argument is the team's record."""
    team = code.argument
    share = Variable(team.add_atomically(_CLAIMED, 1))
    for _ in code.as_long_as(lambda: share.value.compare("<", team.word(_SHARES))):
        work(team.word(_FRAME, POINTER), share.value)
        team.add_atomically(_DONE, 1)
        share.value = team.add_atomically(_CLAIMED, 1)
    _leave(team)


def emit_team(frame: Value, shares: Value, member: ir.Function) -> None:
    """Have all the shares done."""
    code, api = frame.code, frame.word(_FRAME_API, POINTER)
    team = code.call("malloc", POINTER, code.index(8 * (_MEMBERS + 1)))
    team.store_words(frame, shares, 0, 0, shares + 1)  # the caller is a member twice: to work, and to wait
    request, complaint = code.words(5), code.words(3)
    request.store_words(8 * 5, 0, frame.word(_FRAME_CONTEXT), code.address_of(member), team)
    for _ in code.range(1, shares):
        error = api.word(_API_SCHEDULE, POINTER).call(request)
        with code.when(error.compare("!=", None)):
            complaint.store_words(8 * 3, 0, error)
            api.word(_API_DESTROY_ERROR, POINTER).call(complaint)
            _leave(team)
    code.call(member.name, POINTER, team)
    for _ in code.as_long_as(lambda: team.add_atomically(_DONE, 0).compare("<", shares)):
        code.call("sched_yield", INT32)
    _leave(team)


def _leave(team: Value) -> None:
    with team.code.when(team.add_atomically(_MEMBERS, -1).compare("==", 1)):
        team.code.call("free", ir.VoidType(), team)
