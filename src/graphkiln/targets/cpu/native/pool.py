"""The thread pool's protocol.

A caller deals out a job's units evenly, opens the job, and works on it. Each thread claims from its own
seat first, and then from the others. When nothing is left to claim, the caller closes the job and waits
only for the workers that are inside it: one that is asleep or descheduled delays nobody.
"""

from __future__ import annotations

from graphkiln.ir import DType
from graphkiln.runtime.abi import Context, Job, Pool, Seat
from graphkiln.targets.cpu.emit import Function, Int, Pointer, Val

# The fields of Pool.STATE.
_INSIDE = (1 << 16) - 1
_OPEN = 1 << 16
_JOB_SHIFT = 17

_SPINS_BEFORE_YIELDING = 2000  # lets a descheduled thread have the core, when threads outnumber cores
_MXCSR_EVENTS = 0x3F  # these bits record what has happened, and set nothing


def pause(f: Function) -> None:
    if f.machine.architecture == "x86_64":
        f.run("llvm.x86.sse2.pause")
    else:
        f.run("llvm.aarch64.isb", "i32 15")


def spin(f: Function) -> None:
    for _ in f.range(f.integer_parameter()):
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


def _work(f: Function) -> None:
    pool, own, scratch = f.pointer_parameter(), f.integer_parameter(), f.pointer_parameter()
    job = pool + Pool.JOB
    threads, grain = job[Job.THREADS], job[Job.GRAIN]
    for offset in f.range(threads):
        seat = _seat(pool, (own + offset) % threads)
        end = seat[Seat.END]
        left = f.variable(end - (seat + Seat.NEXT).load_atomic())
        with f.while_(lambda: left.value > 0):
            count = (left.value >> 1).at_least(grain)  # large claims first, small ones to even out the end
            first = (seat + Seat.NEXT).update_atomic("add", count)
            with f.if_(first < end):
                run_units(f, job, first, (first + count).at_most(end), scratch)
            left.value = end - (seat + Seat.NEXT).load_atomic()


def parallel(f: Function) -> None:
    pool, job, scratch = f.pointer_parameter(), f.pointer_parameter(), f.pointer_parameter()
    units, threads, state = job[Job.UNITS], job[Job.THREADS], pool + Pool.STATE
    is_taken = f.variable((pool + Pool.TAKEN).load_atomic())
    with f.if_(is_taken.value.eq(0)):
        is_taken.value = (pool + Pool.TAKEN).update_atomic("xchg", 1)
    with f.if_(is_taken.value.ne(0)):
        run_units(f, job, 0, units, scratch)
        f.return_()

    share, extra = units // threads, units % threads
    for index in f.range(threads):
        seat = _seat(pool, index)
        seat[Seat.NEXT] = share * index + extra.at_most(index)
        seat[Seat.END] = share * (index + 1) + extra.at_most(index + 1)
    for field in range(Job.WORDS):
        pool[Pool.JOB + field] = job[field]
    mode = _float_mode(f)
    with f.if_(mode.ne(pool[Pool.FLOAT_MODE]), rare=True):  # a store would take the line from every worker
        pool[Pool.FLOAT_MODE] = mode
    state.update_atomic("add", (1 << _JOB_SHIFT) + _OPEN)
    for index in f.range(1, threads):
        seat = _seat(pool, index)
        flag = seat + Seat.ASLEEP
        with f.if_(flag.load_atomic().ne(0), rare=True), f.if_(flag.update_atomic("xchg", 0).ne(0)):
            f.run(pool.pointer(Pool.WAKE), seat.pointer(Seat.SEMAPHORE))

    f.call(f.unit.shared(_work), pool, 0, scratch)
    state.update_atomic("sub", _OPEN)
    waited = f.variable(0)
    with f.while_(lambda: (state.load_atomic() & _INSIDE).ne(0)):
        pause(f)
        waited.value += 1
        with f.if_(waited.value > _SPINS_BEFORE_YIELDING):
            f.run(pool.pointer(Pool.YIELD))
    (pool + Pool.TAKEN).update_atomic("xchg", 0)


def take_seat(f: Function) -> None:
    """Where a thread starts: the system passes it only one argument."""
    seat = f.pointer_parameter()
    f.call(f.unit.shared(serve), seat.pointer(Seat.POOL), seat[Seat.NUMBER])


def serve(f: Function) -> None:
    """A worker's whole life."""
    pool, own = f.pointer_parameter(), f.integer_parameter()
    state, job, seat = pool + Pool.STATE, pool + Pool.JOB, _seat(pool, own)
    last_job, idle, mode = f.variable(0), f.variable(0), f.variable(_float_mode(f))

    def sleep() -> None:
        woken = f.call(pool.pointer(Pool.SLEEP), seat.pointer(Seat.SEMAPHORE), "i32 1", returns=DType.INT32)
        with f.if_(woken.eq(0), rare=True):
            f.return_()

    def is_new(word: Val) -> Val:
        return (word & _OPEN).ne(0) & (word >> _JOB_SHIFT).ne(last_job.value)

    sleep()  # a new semaphore is free, and must be held before it can block
    with f.while_(lambda: f.number(True, DType.BOOL)):
        with f.if_(is_new(state.load_atomic())):
            word = state.update_atomic("add", 1)
            with f.if_(is_new(word)):
                last_job.value = word >> _JOB_SHIFT
                with f.if_(own < job[Job.THREADS]):
                    with f.if_(mode.value.ne(pool[Pool.FLOAT_MODE]), rare=True):
                        mode.value = pool[Pool.FLOAT_MODE]
                        _set_float_mode(f, mode.value)
                    context = job.pointer(Job.CONTEXT)
                    scratch = f.pointer(context[Context.SCRATCH] + own * context[Context.SCRATCH_BYTES])
                    f.call(f.unit.shared(_work), pool, own, scratch)
                    idle.value = 0
            state.update_atomic("sub", 1)
        pause(f)
        idle.value += 1
        with f.if_((idle.value % _SPINS_BEFORE_YIELDING).eq(0)):
            f.run(pool.pointer(Pool.YIELD))
        with f.if_(idle.value > pool[Pool.SPINS]):
            (seat + Seat.ASLEEP).update_atomic("xchg", 1)
            # A job that opened just before the flag went up would not wake this worker.
            stays_up = f.variable(is_new(state.load_atomic()))
            with f.if_(stays_up.value):
                stays_up.value = (seat + Seat.ASLEEP).update_atomic("xchg", 0).ne(0)
            with f.if_(~stays_up.value):
                sleep()
                idle.value = 0
