"""Reads the docstrings that stand below attributes, which Python itself discards."""

import ast
import inspect
import sys
from functools import cache
from itertools import pairwise


def attribute_docstrings(cls):
    """By attribute, with those that `cls` inherits."""
    found = {}
    for base in reversed(cls.__mro__):
        if base.__module__.startswith("tokenloom"):
            found |= _of_module(base.__module__).get(base.__name__, {})
    return found


@cache
def _of_module(name):
    tree = ast.parse(inspect.getsource(sys.modules[name]))
    return {node.name: dict(_of_class(node)) for node in tree.body if type(node) is ast.ClassDef}


def _of_class(node):
    for statement, following in pairwise(node.body):
        match statement, following:
            case (
                ast.AnnAssign(target=ast.Name(name)) | ast.Assign(targets=[ast.Name(name)]),
                ast.Expr(ast.Constant(str(text))),
            ):
                yield name, " ".join(text.split())
