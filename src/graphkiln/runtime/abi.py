"""The records that native code and Python share. Each is an array of 64-bit words.

Besides `multiply_at_peak`, for profiles, a program exports three functions that return a `Status`:

    plan(context, sizes)          checks the inputs' shapes, reserves memory, and gives the outputs' shapes
    run(context, sizes, buffers)  computes; call `plan` first
    release(context)              frees the memory that the context holds

`sizes` is every input's shape and then every output's, end to end, and `buffers` is their addresses. An
output is "late" if its shape depends on data: `run` then fills in its shape, and an address inside the
context's memory. A context starts as zeros, apart from its fields up to `PROFILE`. It serves one caller
at a time.

An output "grows" if it is an input with rows added. When `Context.IN_PLACE` is set, each such output is in
its input's memory, and `run` only adds the rows. `schedule/growth.py` has the layout.
"""

from enum import IntEnum, auto

CACHE_LINE_WORDS = 8
MAX_THREADS = 256
DESK_COUNT = 8  # callers that can have the workers' help at once
STOP_CHECK = "graphkiln.stop"  # in a thread's own dict, the key of a Python function that `poll` calls
NEEDS_ROOM = "the state needs room for {} rows"  # the message of a run in place that is short of it


class Status(IntEnum):
    """Any value from `FIRST_MESSAGE` on numbers one of the program's messages."""

    OK = 0
    MISMATCH = auto()
    OUT_OF_MEMORY = auto()
    INTERRUPTED = auto()
    FIRST_MESSAGE = auto()


class Context(IntEnum):
    WEIGHTS = 0
    BORROWED = auto()  # the weights that a variant shares with earlier code
    POOL = auto()
    THREADS = auto()
    PARALLEL = auto()  # parallel(pool, job, scratch): runs a job on the pool, or alone if no desk is free
    RESERVE = auto()  # reserve(context, block, bytes, keeps contents): grows a `Block`
    ADVISE = auto()  # madvise, to ask for huge pages; may be null
    POLL = auto()  # poll(): loops call it now and then, and stop unless it gives 0; may be null
    PROFILE = auto()  # totals of clock ticks, operations and bytes for each kernel; may be null
    STATUS = auto()
    DETAILS = auto()  # the numbers that an error's message shows
    SCRATCH = 2 * CACHE_LINE_WORDS + 1
    SCRATCH_BYTES = auto()  # for each thread
    LAST_POLL = auto()
    NEXT_IDLE = auto()
    IN_PLACE = auto()
    ROOM = auto()  # the rows that each growing input has room for; 0 if they are dense
    DESK = auto()  # the number of the pool's desk that it last had
    FRAME = 3 * CACHE_LINE_WORDS  # the program's own words: sizes, addresses and blocks


MAX_DETAILS = Context.SCRATCH - Context.DETAILS


class Block(IntEnum):
    ADDRESS = 0
    CAPACITY = auto()
    ALLOCATION = auto()
    WORDS = auto()


class Job(IntEnum):
    """`kernel(context, frame, table, first, last, scratch)` does the units from `first` up to `last`."""

    KERNEL = 0
    CONTEXT = auto()
    FRAME = auto()
    TABLE = auto()
    GRAIN = auto()  # the fewest units that are worth claiming
    PATIENCE = auto()  # how many finished shares a worker looks at before it leaves
    THREADS = auto()
    UNITS = auto()
    WORDS = auto()


class Desk(IntEnum):
    """Where one caller posts its jobs. All that a worker reads of a job is in one cache line."""

    STATE = 0  # the job's number, which workers it invites, and how many threads; none once it is closed
    JOB = 1  # its fields before `Job.THREADS`
    FLOAT_MODE = 7  # the caller's rounding and handling of subnormals, which workers take on
    OWNER = 2 * CACHE_LINE_WORDS  # the context whose job it is, or 0
    WORDS = 4 * CACHE_LINE_WORDS


class Pool(IntEnum):
    WORKERS = 0
    SPINS = auto()  # how long a worker waits for a job before it sleeps
    SLEEP = auto()  # sleep(semaphore, 1): gives 0 to make the worker return
    WAKE = auto()  # wake(semaphore)
    YIELD = auto()
    DESKS = 2 * CACHE_LINE_WORDS
    SEATS = 2 * CACHE_LINE_WORDS + DESK_COUNT * Desk.WORDS


class Share(IntEnum):
    """One thread's part of a job. Share 0 is the caller's."""

    NEXT = 0
    END = auto()
    INSIDE = auto()  # not 0 while its worker may touch the job
    WORDS = 2 * CACHE_LINE_WORDS


class Seat(IntEnum):
    """The worker with this number, from 1 on, and the share with this number at each desk."""

    ASLEEP = 0
    SEMAPHORE = auto()
    POOL = auto()  # this and the seat's number are for a thread that starts with only the seat's address
    NUMBER = auto()
    SHARES = 2 * CACHE_LINE_WORDS
    WORDS = 2 * CACHE_LINE_WORDS + DESK_COUNT * Share.WORDS


class Binding(IntEnum):
    """What the native `call` needs to run a program on a dict of arrays."""

    TEMPLATE = 0  # the start of a new context
    PLAN = Context.STATUS + 0
    RUN = auto()
    CONTEXT_WORDS = auto()
    IDLE = auto()  # a list of contexts that no caller is using
    IDLE_LOCK = auto()
    INPUTS = auto()
    OUTPUTS = auto()
    SIZE_WORDS = auto()
    OBJECT_HEAD = auto()  # the bytes that every Python object starts with
    NONE = auto()
    DICT_TYPE = auto()
    ARRAY_TYPE = auto()
    NEW_ARRAY = auto()  # PyArray_NewFromDescr
    PORTS = auto()


class Port(IntEnum):
    """One input or output of a `Binding`."""

    NAME = 0
    DTYPE = auto()
    SCALAR_TYPE = auto()
    ITEM_BYTES = auto()
    RANK = auto()
    FIRST_SIZE = auto()
    BLOCK = auto()  # of a late output: the word of the context where its `Block` starts. 0 for any other.
    AXIS = auto()  # that it grows along, or -1
    SOURCE = auto()  # of an output that grows: the number of its input's port
    LENDER = auto()  # of an output: a Python function from a number of bytes to an array of them, or None
    WORDS = auto()


class Array(IntEnum):
    """The words of NumPy's array object that native code reads, after the head that every object has."""

    TYPE = -1
    DATA = 0
    RANK = 1  # a C int
    SHAPE = 2
    STRIDES = 3
    BASE = 4  # the object that keeps its data alive
    DTYPE = 5
    FLAGS = 6  # a C int


CONTIGUOUS_AND_ALIGNED = 0x101  # of `Array.FLAGS`
WRITEABLE = 0x400
DTYPE_BYTE_ORDER = 10  # a byte of the dtype object: after its head come its scalar type, kind and code
