"""YAML that holds secrets: every value stays text, and no error quotes the file."""

from collections.abc import Sequence
from typing import Any

import yaml
from yaml.reader import ReaderError

_TAG = "tag:yaml.org,2002:"
_QUOTE_IT = "put a value that begins with a symbol in quotes"
# PyYAML's own messages quote the file. Each of these stands for those that hold its first part.
_CAUSES = (
    ("'\\t'", "YAML does not allow a tab here: use spaces"),
    ("'`'", "a backtick cannot begin a value: remove any Markdown fence"),
    ("mapping values", "check the indentation, and that a plain space follows each colon above"),
    ("expected ':'", "a field needs a colon and a space after its name"),
    ("another document", "the file may hold only one YAML document: remove this `---`"),
    ("end of stream", "a quote is not closed"),
    ("expected ',' or", "a bracket is not closed, or a comma is missing"),
    ("<block end>", "the indentation does not match the lines above, or text follows a quote"),
    ("escape", "a backslash in double quotes begins an escape: use single quotes"),
)


class DocumentError(Exception):
    def __init__(self, line: int, cause: str) -> None:
        super().__init__(f"line {line}: {cause}")


class Document:
    """`value` is made of dicts, lists, strings and None. Raises DocumentError."""

    def __init__(self, data: bytes) -> None:
        try:
            loader = _TextLoader(data)
            self._root = loader.get_single_node()
            self.value: Any = self._root and loader.construct_document(self._root)
        except ReaderError as error:
            line = data[: error.position].count(b"\n") + 1
            raise DocumentError(line, "this is not plain text: save the file as UTF-8") from None
        except yaml.MarkedYAMLError as error:
            raise _without_quotations(error) from None
        except (RecursionError, ValueError, OverflowError):  # the last two from a bad \U escape
            raise DocumentError(loader.line + 1, "this is not valid YAML") from None

    def line_of(self, path: Sequence[str | int]) -> int:
        """Of the field or item at `path`, or else of the nearest one that contains it."""
        node = place = self._root
        for step in path:
            if isinstance(node, yaml.MappingNode):
                fields = {name.value: (name, value) for name, value in node.value}
                place, node = fields.get(step, (place, None))
            elif isinstance(node, yaml.SequenceNode) and isinstance(step, int):
                place = node = node.value[step]
        return place.start_mark.line + 1 if place else 1


class _TextLoader(yaml.SafeLoader):
    """YAML's own types would turn the key 0123 into 83, and the name `no` into False."""

    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [(tag, form) for tag, form in resolvers if tag in (f"{_TAG}null", f"{_TAG}merge")]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }
    yaml_constructors = {  # noqa: RUF012
        tag: yaml.SafeLoader.yaml_constructors[tag]
        for tag in (None, f"{_TAG}null", f"{_TAG}str", f"{_TAG}seq", f"{_TAG}map")
    }

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        """PyYAML would keep the last of two equal fields, without a word."""
        node, lines = super().compose_mapping_node(anchor), dict[str, int]()
        for name, _ in node.value:
            line = name.start_mark.line + 1
            if not isinstance(name, yaml.ScalarNode):
                raise DocumentError(line, _QUOTE_IT)
            if name.value in lines:
                cause = f"this field repeats the one on line {lines[name.value]}"
                raise DocumentError(line, f"{cause}. Each entry of a list begins with `- `")
            lines[name.value] = line
        return node


def _without_quotations(error: yaml.MarkedYAMLError) -> DocumentError:
    problem = error.problem or ""
    cause = next((cause for sign, cause in _CAUSES if sign in problem), _QUOTE_IT)
    # PyYAML notices these only further down.
    unfinished = any(sign in problem for sign in ("expected ':'", "end of stream", "expected ','"))
    mark = error.context_mark if unfinished else error.problem_mark
    return DocumentError(mark.line + 1 if mark else 1, cause)
