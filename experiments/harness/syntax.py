"""A hash of Python source that comments, docstrings, annotations, imports, renames and moves leave as it is."""

import ast
import functools
import hashlib
from collections.abc import Iterable
from pathlib import Path

NAME_FIELDS = ("id", "name", "arg", "attr")


def syntax_hash(files: Iterable[Path], library: Path) -> str:
    """Names that `library` defines are numbered by their first use in each file. All other names count as written."""
    own = _names_defined_in(library)
    trees = sorted(str(_outline(ast.parse(file.read_bytes()), own, {})) for file in files)
    return hashlib.sha256("".join(trees).encode()).hexdigest()[:16]


@functools.cache
def _names_defined_in(library: Path) -> frozenset[str]:
    names = set()
    for node in (node for file in library.rglob("*.py") for node in ast.walk(ast.parse(file.read_bytes()))):
        if isinstance(node, (ast.FunctionDef, ast.ClassDef, ast.arg)) or isinstance(getattr(node, "ctx", 0), ast.Store):
            names |= {getattr(node, field) for field in NAME_FIELDS if hasattr(node, field)}
    return frozenset(names | {file.stem for file in library.rglob("*")})


def _outline(node: object, own: frozenset[str], numbers: dict[str, int]) -> object:
    if isinstance(node, list):
        return [_outline(each, own, numbers) for each in node if not _is_inert(each)]
    if not isinstance(node, ast.AST):
        return node
    parts: list[object] = [type(node).__name__]
    for field, value in ast.iter_fields(node):
        if field in NAME_FIELDS and value in own:
            parts.append(numbers.setdefault(value, len(numbers)))
        elif field not in ("annotation", "returns") and value not in (None, []):  # Python's versions add empty fields
            parts.append(_outline(value, own, numbers))
    return parts


def _is_inert(node: object) -> bool:
    is_docstring = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
    return is_docstring or isinstance(node, (ast.Import, ast.ImportFrom))
