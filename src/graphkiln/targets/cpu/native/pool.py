"""The thread pool's protocol.

A caller takes a desk, deals out its job's units evenly into shares, opens the job, and works on it. Idle
workers watch every desk, so several callers share them. Each thread claims from its own share first, and
then from those after it. A worker soon gives up on a small job, but the caller goes through every share.
It then closes the job, and waits only for the workers that are inside it: one that is asleep, descheduled
or at another desk delays nobody.

Until it steals, a worker writes only to its own share's cache line. It marks itself inside there, and then
looks again whether the job is open; the caller closes the job, and then looks at the marks. So one of them
always sees the other.
"""

from __future__ import annotations

from collections.abc import Iterator

from graphkiln.ir import DType
from graphkiln.runtime.abi import DESK_COUNT, Context, Desk, Job, Pool, Seat, Share
from graphkiln.targets.cpu.emit import Function, Int, Pointer, Val, Variable

# `Desk.STATE` from its lowest bits: the number of threads, of workers that it passes over, and of the job.
_FIELD_BITS = 10
_FIELD = (1 << _FIELD_BITS) - 1
_JOB_SHIFT = 2 * _FIELD_BITS

_SPINS_BEFORE_YIELDING = 2000  # lets a descheduled thread have the core, when threads outnumber cores
_MXCSR_EVENTS = 0x3F  # these bits record what has happened, and set nothing


def pause(f: Function) -> None:
    if f.machine.architecture == "x86_64":
        f.run("llvm.x86.sse2.pause")
    else:
        f.run("llvm.aarch64.isb", "i32 15")


def spin(f: Function) -> None:
    """Takes as long as an idle worker does for this many turns."""
    pool = f.pointer_parameter()
    for _ in f.range(f.integer_parameter()):
        for number in f.range(DESK_COUNT):
            (_desk(pool, number) + Desk.STATE).load_atomic()
        pause(f)


def _float_mode(f: Function) -> Val:
    """How this thread rounds, and whether it flushes subnormals to zero."""
    if f.machine.architecture != "x86_64":
        return f.call("llvm.aarch64.get.fpcr")
    f.run("llvm.x86.sse.stmxcsr", word := f.stack(1, DType.INT32))
    return word[0].to(DType.INT64) & ~_MXCSR_EVENTS


def _set_float_mode(f: Function, mode: Val) -> None:
    if f.machine.architecture != "x86_64":
        f.run("llvm.aarch64.set.fpcr", mode)
        return
    word = f.stack(1, DType.INT32)
    word[0] = mode.to(DType.INT32)
    f.run("llvm.x86.sse.ldmxcsr", word)


def run_units(f: Function, job: Pointer, first: Int, last: Int, scratch: Pointer) -> None:
    arguments = (job.pointer(field) for field in (Job.CONTEXT, Job.FRAME, Job.TABLE))
    f.call(job.pointer(Job.KERNEL), *arguments, first, last, scratch)


def _seat(pool: Pointer, index: Int) -> Pointer:
    return pool + Pool.SEATS + index * int(Seat.WORDS)


def _desk(pool: Pointer, number: Int) -> Pointer:
    return pool + Pool.DESKS + number * int(Desk.WORDS)


def _share(pool: Pointer, desk: Int, index: Int) -> Pointer:
    return _seat(pool, index) + Seat.SHARES + desk * int(Share.WORDS)


def _work(f: Function) -> None:
    pool, scratch = f.pointer_parameter(), f.pointer_parameter()
    desk, own, threads, patience = (f.integer_parameter() for _ in range(4))
    job, index, looks = _desk(pool, desk) + Desk.JOB, f.variable(own), f.variable(patience)
    grain = job[Job.GRAIN]
    for _ in f.range(threads):
        share = _share(pool, desk, index.value)
        end = share[Share.END]
        left = f.variable(end - (share + Share.NEXT).load_atomic())
        looks.value -= (left.value <= 0).to(DType.INT64)
        with f.while_(lambda: left.value > 0):
            count = (left.value >> 1).at_least(grain)  # large claims first, small ones to even out the end
            first = (share + Share.NEXT).update_atomic("add", count)
            with f.if_(first < end):
                run_units(f, job, first, (first + count).at_most(end), scratch)
            left.value = end - (share + Share.NEXT).load_atomic()
        with f.if_(looks.value <= 0):
            f.return_()
        index.value = (index.value + 1).eq(threads).select(0, index.value + 1)


def _take_desk(f: Function) -> None:
    """Gives a desk's number, or -1. A job inside another gets none, since its threads' scratch is in use."""
    pool, context = f.pointer_parameter(), f.pointer_parameter()
    last = context[Context.DESK]
    for offset in f.range(DESK_COUNT):
        number = (last + offset) & (DESK_COUNT - 1)
        word = _desk(pool, number) + Desk.OWNER
        owner = word.load_atomic()
        with f.if_(owner.eq(context.address)):
            f.return_(-1)
        with f.if_(owner.eq(0)), f.if_(word.claim(context.address)):
            with f.if_(number.ne(last), rare=True):  # a store would take the line from every worker
                context[Context.DESK] = number
            f.return_(number)
    f.return_(-1)


def _workers_passed_over(f: Function, pool: Pointer, context: Pointer, desk: Val) -> Val:
    """Callers that may each use only some of the workers get different ones."""
    passed = f.variable(0)
    with f.if_(desk > 0):
        team = context[Context.THREADS] - 1
        passed.value = desk % (pool[Pool.WORKERS] // team).at_least(1) * team
    return passed.value


def parallel(f: Function) -> None:
    pool, job, scratch = f.pointer_parameter(), f.pointer_parameter(), f.pointer_parameter()
    units, threads, context = job[Job.UNITS], job[Job.THREADS], job.pointer(Job.CONTEXT)
    number = f.call(f.unit.shared(_take_desk), pool, context)
    with f.if_(number < 0):
        run_units(f, job, 0, units, scratch)
        f.return_()

    desk, each, extra = _desk(pool, number), units // threads, units % threads
    for index in f.range(threads):
        share = _share(pool, number, index)
        share[Share.NEXT] = each * index + extra.at_most(index)
        share[Share.END] = each * (index + 1) + extra.at_most(index + 1)
    state, passed, mode = desk + Desk.STATE, _workers_passed_over(f, pool, context, number), _float_mode(f)
    closed = ((state.load_atomic() >> _JOB_SHIFT) + 1) << _JOB_SHIFT
    for field in range(Job.THREADS):
        desk[Desk.JOB + field] = job[field]
    desk[Desk.FLOAT_MODE] = mode
    state.update_atomic("xchg", closed + (passed << _FIELD_BITS) + threads)
    for index in f.range(1, threads):
        seat = _seat(pool, passed + index)
        flag = seat + Seat.ASLEEP
        with f.if_(flag.load_atomic().ne(0), rare=True), f.if_(flag.update_atomic("xchg", 0).ne(0)):
            f.run(pool.pointer(Pool.WAKE), seat.pointer(Seat.SEMAPHORE))

    f.call(f.unit.shared(_work), pool, scratch, number, 0, threads, threads)
    state.update_atomic("xchg", closed)
    waited = f.variable(0)
    for index in f.range(1, threads):
        inside = _share(pool, number, index) + Share.INSIDE
        with f.while_(lambda: inside.load_atomic().ne(0)):
            pause(f)
            waited.value += 1
            with f.if_(waited.value > _SPINS_BEFORE_YIELDING):
                f.run(pool.pointer(Pool.YIELD))
    (desk + Desk.OWNER).release()


def take_seat(f: Function) -> None:
    """Where a thread starts: the system passes it only one argument."""
    seat = f.pointer_parameter()
    f.call(f.unit.shared(serve), seat.pointer(Seat.POOL), seat[Seat.NUMBER])


def _invited_share(state: Val, worker: Val) -> Val:
    """The number of this worker's share in the job, or 0 if it has none or the job is closed."""
    index = worker - (state >> _FIELD_BITS & _FIELD)
    return index.is_index_below(state & _FIELD).select(index, 0)


def _help(f: Function, pool: Pointer, number: Int, state: Val, index: Val, mode: Variable) -> None:
    """Works on the job that `state` describes, unless it has closed meanwhile."""
    desk, inside = _desk(pool, number), _share(pool, number, index) + Share.INSIDE
    inside.update_atomic("add", 1)  # a worker that is late for an earlier job may have marked it too
    with f.if_((desk + Desk.STATE).load_atomic().eq(state)):
        with f.if_(mode.value.ne(desk[Desk.FLOAT_MODE]), rare=True):
            mode.value = desk[Desk.FLOAT_MODE]
            _set_float_mode(f, mode.value)
        job = desk + Desk.JOB
        context = job.pointer(Job.CONTEXT)
        scratch = f.pointer(context[Context.SCRATCH] + index * context[Context.SCRATCH_BYTES])
        f.call(f.unit.shared(_work), pool, scratch, number, index, state & _FIELD, job[Job.PATIENCE])
    inside.update_atomic("sub", 1)


def serve(f: Function) -> None:
    """A worker's whole life."""
    pool, own = f.pointer_parameter(), f.integer_parameter()
    seat, seen = _seat(pool, own), f.stack(DESK_COUNT)  # the state that it last dealt with, at each desk
    idle, mode = f.variable(0), f.variable(_float_mode(f))

    def sleep() -> None:
        woken = f.call(pool.pointer(Pool.SLEEP), seat.pointer(Seat.SEMAPHORE), "i32 1", returns=DType.INT32)
        with f.if_(woken.eq(0), rare=True):
            f.return_()

    def invitations() -> Iterator[tuple[Int, Val, Val]]:
        for number in f.range(DESK_COUNT):
            state = (_desk(pool, number) + Desk.STATE).load_atomic()
            with f.if_(state.ne(seen[number])):
                for is_invited in f.either((index := _invited_share(state, own)) > 0):
                    if is_invited:
                        yield number, state, index
                    else:
                        seen[number] = state

    for desk in range(DESK_COUNT):
        seen[desk] = 0
    sleep()  # a new semaphore is free, and must be held before it can block
    with f.while_(lambda: f.number(True, DType.BOOL)):
        for number, state, index in invitations():
            _help(f, pool, number, state, index, mode)
            seen[number], idle.value = state, 0
        pause(f)
        idle.value += 1
        with f.if_((idle.value % _SPINS_BEFORE_YIELDING).eq(0)):
            f.run(pool.pointer(Pool.YIELD))
        with f.if_(idle.value > pool[Pool.SPINS]):
            (seat + Seat.ASLEEP).update_atomic("xchg", 1)
            # A job that opened just before the flag went up would not wake this worker.
            stays_up = f.variable(f.number(False, DType.BOOL))
            for _ in invitations():
                stays_up.value = f.number(True, DType.BOOL)
            with f.if_(stays_up.value):
                stays_up.value = (seat + Seat.ASLEEP).update_atomic("xchg", 0).ne(0)
            with f.if_(~stays_up.value):
                sleep()
                idle.value = 0
