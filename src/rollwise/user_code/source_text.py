"""Finds the source of a code object, which unlike its bytecode is the same under every version of Python."""

import ast
import functools
import linecache
import warnings
from types import CodeType


def source_of(code: CodeType) -> str | None:
    """The text of a function, or of the lambdas that start on a lambda's line. None for code made by `exec`."""
    linecache.checkcache(code.co_filename)
    return _source_in("".join(linecache.getlines(code.co_filename)), code.co_name, code.co_firstlineno)


@functools.lru_cache(maxsize=1024)  # `get_source_segment` goes through the whole file at each call
def _source_in(text: str, name: str, first_line: int) -> str | None:
    nodes = _functions_in(text).get((name, first_line), [])
    return "\n".join(ast.get_source_segment(text, node) or "" for node in nodes) or None


@functools.lru_cache(maxsize=32)
def _functions_in(text: str) -> dict[tuple[str, int], list[ast.AST]]:
    """By name and first line. `inspect.getsource` would give a lambda's whole statement, with any settings in it."""
    try:
        with warnings.catch_warnings(action="ignore"):  # importing the file has given them already
            tree = ast.parse(text)
    except (SyntaxError, ValueError):  # edited since it was imported, or a notebook's cell
        return {}
    found: dict[tuple[str, int], list[ast.AST]] = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda):
            first_line = min(each.lineno for each in [node, *getattr(node, "decorator_list", [])])
            found.setdefault((getattr(node, "name", "<lambda>"), first_line), []).append(node)
    return found
