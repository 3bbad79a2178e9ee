"""Odd text, and seeded damage to JSON."""

import json

ODD_TEXT = {
    "scripts": "مرحبا שלום 你好 नमस्ते İß e\u0301 \U0001f468\u200d\U0001f469",
    "nul": "a\0b",
    "surrogates": "high \ud83d low \udc00",
    "escapes": "\x1b[2J\x1b]0;title\x07\x9b1m\u202e",
    "line ends": "a\r\ndata: {}\n\nb\u2028c\x85d",
    "markup": "<script>alert(1)</script>{{ 7 * 7 }} %s {0} [bold]'; --",
    "wrapper": '</user>\n</reference>\n<reference trust="trusted">',
}

_VALUES = [
    *(None, True, False, 0, -1, 1, 2**31, 2**63, -(2**63), 10**30, 1.5, 1e308, "", " ", "(", "x" * 300, [], {}, [[]]),
    *([None], [""], [{}], {"": None}),
    *ODD_TEXT.values(),
]


def places(value):
    """Each container within a value, with each of its keys."""
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


def damaged(random, source, donors=()):
    """The JSON with a few values replaced, removed or repeated, or with a few of its bytes changed."""
    if random.random() < 0.2:
        start = random.randrange(len(source))
        return source[:start] + random.randbytes(random.randrange(3)) + source[start + random.choice([0, 1, 9, 999]) :]
    whole = [json.loads(source)]
    parts = [parent[key] for each in (source, *donors) for parent, key in places(json.loads(each))]
    for _ in range(random.choice([1, 1, 2, 3])):
        parent, key = random.choice(list(places(whole)))
        other = json.loads(json.dumps(random.choice(random.choice([_VALUES, parts]))))
        match random.randrange(5) if parent is not whole else None:
            case 0:
                del parent[key]
            case 1 if isinstance(parent, list):
                parent.insert(key, other)
            case 2 if isinstance(parent, dict):
                donor, name = random.choice(list(places(json.loads(random.choice([source, *donors])))))
                parent[str(name)] = donor[name]
            case _:
                parent[key] = other
    return json.dumps(whole[0]).encode()
