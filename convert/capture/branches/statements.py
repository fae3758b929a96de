"""Telling from a model's source whether a statement that reads a tensor can change its answer."""

import ast
import functools
import linecache
import re
from types import FrameType

_REPORTING_CALLS = {
    *("print", "warn", "debug", "info", "warning", "warning_once", "error", "log"),
    "_assert",
}


@functools.lru_cache(maxsize=32)
def _statements(source: str) -> list[ast.stmt]:
    """Outer statements come before those inside them."""
    try:
        return [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.stmt)]
    except SyntaxError:
        return []


def cannot_change_the_trace(frame: FrameType) -> bool:
    """Whether the statement being run can only raise, warn or print, or is off while tracing."""
    line, _, column, _ = list(frame.f_code.co_positions())[frame.f_lasti // 2]
    if line is None or column is None:
        return False
    linecache.checkcache(frame.f_code.co_filename)
    source = "".join(linecache.getlines(frame.f_code.co_filename, frame.f_globals))
    around = [
        node
        for node in _statements(source)
        if (node.lineno, node.col_offset) <= (line, column)
        if (line, column) < (node.end_lineno, node.end_col_offset)
    ]
    if not around or any(isinstance(node, ast.Try) and node.handlers for node in around):
        return False
    statement = around[-1]
    if isinstance(statement, ast.If):
        if _is_off_while_tracing(statement.test):
            return True
        sides = (statement.body, statement.orelse)
        if any(side and isinstance(side[-1], ast.Raise) and not _leaves(side) for side in sides):
            return True
    return _only_reports(statement)


def _is_off_while_tracing(test: ast.expr) -> bool:
    """As in `many_boxes and not is_tracing()`, where the author has chosen the trace's side."""
    if not (isinstance(test, ast.BoolOp) and isinstance(test.op, ast.And)):
        return False
    return any(re.fullmatch(r"not [\w.]*is_tracing\(\)", ast.unparse(part)) for part in test.values)


def _leaves(block: list[ast.stmt]) -> bool:
    """Whether a block can be left before its end."""
    nodes = (node for statement in block for node in ast.walk(statement))
    return any(isinstance(node, ast.Return | ast.Break | ast.Continue) for node in nodes)


def _only_reports(statement: ast.stmt) -> bool:
    if isinstance(statement, ast.If):
        return all(map(_only_reports, statement.body + statement.orelse))
    if isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Call):
        return ast.unparse(statement.value.func).rpartition(".")[2] in _REPORTING_CALLS
    return isinstance(statement, ast.Assert | ast.Raise | ast.Pass)
