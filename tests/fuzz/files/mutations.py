"""Changes to bytes, text and JSON. Each function takes a `random.Random` first."""

import json
import math
import re

SMALL = [-3, -2, -1, 0, 0, 1, 1, 2, 3, 4, 5, 7, 16, 33, 65]
HUGE = [10**5, 2**31 - 1, 2**31, -(2**31), 2**32 + 1, 2**40, 2**48, 2**62, 2**63 - 1, -(2**63)]
FLOATS = [0.0, -0.0, 0.5, -1.0, 3.0, 1e-40, 1e12, -3e38, math.inf, -math.inf, math.nan]
NAMES = ["", " ", "a\nb", "{0} {x} %s %d", "\"'\\", "[red]é[/]", "\0", "../up", "/", ".", "x" * 300, "²"]

_TOKEN = re.compile(r"\w+|\s+|.", re.DOTALL)
_STRANGE_TOKENS = [*"()[]{}<>,:.-^$#\"'\\\r\n", "1e999", "9" * 5000, "٣", "\ufeff", "x{}", "file:", *NAMES]


def integer(random):
    return random.choice(SMALL if random.random() < 0.7 else HUGE)


def a_few(random):
    """How many changes to make at once."""
    return range(random.choice([1, 1, 1, 2, 2, 4]))


def mutate_bytes(random, contents):
    data = bytearray(contents)
    for _ in a_few(random):
        # The ends of a file hold its header and its index.
        place = random.choice([random.randrange(48), len(data) - random.randrange(48), *[None] * 4])
        start = random.randint(0, len(data)) if place is None else max(place, 0)
        end = start + random.choice([1, 1, 2, 4, 8, 64])
        match random.choice(["flip", "flip", "step", "fill", "delete", "repeat", "insert", "cut"]):
            case "flip":
                data[start : start + 1] = [byte ^ (1 << random.randrange(8)) for byte in data[start:][:1]]
            case "step":
                data[start : start + 1] = [(byte + random.choice([-1, 1])) % 256 for byte in data[start:][:1]]
            case "fill":
                data[start:end] = [random.choice([0, 0x7F, 0x80, 0xFF])] * len(data[start:end])
            case "delete":
                del data[start:end]
            case "repeat":
                data[start:start] = data[start:end]
            case "insert":
                data[start:start] = random.randbytes(end - start)
            case "cut":
                del data[start:]
    return bytes(data)


def mutate_text(random, text, donor):
    """Changes whole tokens, mostly for others of their sort from `donor`, so that much of it still parses."""
    tokens, others = _TOKEN.findall(text), _TOKEN.findall(donor)
    for _ in a_few(random):
        start = random.randrange(len(tokens) + 1)
        end = start + random.choice([1, 1, 2, 5, 20])
        match random.choice(["number", "number", "word", "word", "word", "delete", "repeat", "graft", "odd"]):
            case "number":
                _replace_one(random, tokens, str.isdecimal, str(integer(random)))
            case "word":
                _replace_one(
                    random, tokens, str.isidentifier, random.choice([*filter(str.isidentifier, others)])
                )
            case "delete":
                del tokens[start:end]
            case "repeat":
                tokens[start:start] = tokens[start:end] * random.choice([1, 1, 2, 40])
            case "graft":
                tokens[start:start] = others[random.randrange(len(others)) :][: end - start]
            case "odd":
                tokens[start : start + random.randrange(2)] = [random.choice(_STRANGE_TOKENS)]
    return "".join(tokens)


def _replace_one(random, tokens, is_suitable, token):
    if places := [place for place, old in enumerate(tokens) if is_suitable(old)]:
        tokens[random.choice(places)] = token


def mutate_json(random, text):
    """Replaces, removes or renames values anywhere in a document."""
    holder = [json.loads(text)]
    for _ in a_few(random):
        container, key = random.choice(list(_places(holder)))
        action = "replace" if container is holder else random.choice(["replace"] * 3 + ["remove", "rename"])
        if action == "replace":
            container[key] = _json_value(random, container[key])
        elif action == "remove":
            del container[key]
        elif isinstance(container, dict):
            container[random.choice(NAMES)] = container.pop(key)
    return json.dumps(holder[0]).encode()


def _places(container):
    for key, value in container.items() if isinstance(container, dict) else enumerate(container):
        yield container, key
        if isinstance(value, dict | list):
            yield from _places(value)


def _json_value(random, old):
    near = old + random.choice([-8, -1, 1, 64]) if isinstance(old, int) else {"values": old}
    scalars = [None, True, 10**400, integer(random), random.choice(FLOATS), random.choice(NAMES)]
    return random.choice([*scalars, [], {}, [old], near])
