"""Deciding from source code whether a statement that reads a tensor can change the outputs."""

import ast
import functools
import linecache
import re
from types import FrameType

_REPORTING_CALLS = {"print", "warn", "_assert"}
_REPORTING_CALLS |= {"debug", "info", "warning", "warning_once", "error", "log"}


@functools.lru_cache(maxsize=32)
def _statements(source: str) -> list[ast.stmt]:
    """Return every statement, outer ones before those inside them."""
    try:
        return [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.stmt)]
    except SyntaxError:
        return []


def cannot_change_the_trace(frame: FrameType) -> bool:
    """Return whether the running statement can only raise or report, or is off while tracing."""
    # There is one position for each two-byte instruction.
    line, _, column, _ = list(frame.f_code.co_positions())[frame.f_lasti // 2]
    if line is None or column is None:
        return False
    linecache.checkcache(frame.f_code.co_filename)
    source = "".join(linecache.getlines(frame.f_code.co_filename, frame.f_globals))
    enclosing = [
        node
        for node in _statements(source)
        if (node.lineno, node.col_offset) <= (line, column)
        if (line, column) < (node.end_lineno, node.end_col_offset)
    ]
    if not enclosing or any(isinstance(node, ast.Try) and node.handlers for node in enclosing):
        return False
    statement = enclosing[-1]
    if isinstance(statement, ast.If):
        if _is_off_while_tracing(statement.test):
            return True
        if _always_raises(statement.body) or _always_raises(statement.orelse):
            return True
    return _only_reports(statement)


def _is_off_while_tracing(test: ast.expr) -> bool:
    """Match `... and not is_tracing()`, where the author has chosen the side that is traced."""
    if not (isinstance(test, ast.BoolOp) and isinstance(test.op, ast.And)):
        return False
    return any(re.fullmatch(r"not [\w.]*is_tracing\(\)", ast.unparse(part)) for part in test.values)


def _always_raises(block: list[ast.stmt]) -> bool:
    if not block or not isinstance(block[-1], ast.Raise):
        return False
    nodes = (node for statement in block for node in ast.walk(statement))
    return not any(isinstance(node, ast.Return | ast.Break | ast.Continue) for node in nodes)


def _only_reports(statement: ast.stmt) -> bool:
    if isinstance(statement, ast.If):
        return all(map(_only_reports, statement.body + statement.orelse))
    if isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Call):
        return ast.unparse(statement.value.func).rpartition(".")[2] in _REPORTING_CALLS
    return isinstance(statement, ast.Assert | ast.Raise | ast.Pass)
