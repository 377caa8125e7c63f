"""What the names of GGUF files say."""

import re

_PART = re.compile(r"(?P<stem>.*)-\d{5}-of-(?P<count>(?!00000)\d{5})\.gguf")


def parts_of(name: str) -> list[str]:
    """The names of all the files of a model, from that of one."""
    if not (match := _PART.fullmatch(name)):
        return [name]
    count = int(match["count"])
    return [f"{match['stem']}-{n:05}-of-{count:05}.gguf" for n in range(1, count + 1)]
