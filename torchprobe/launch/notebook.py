"""The cell magic `%%torchprobe`, which profiles one cell as `torchprobe run` would a script."""

import ast
import difflib
import shlex
from collections.abc import Callable
from functools import partial
from typing import Any

from IPython.core.error import UsageError
from IPython.display import display

from torchprobe import options
from torchprobe.errors import OptionError
from torchprobe.launch.attach import Attachment
from torchprobe.launch.flags import SWITCHES, WITH_VALUE, split_leading
from torchprobe.log import harmless, say
from torchprobe.recording.ranges import profiler_attached


def load_ipython_extension(shell: Any) -> None:
    def torchprobe(line: str, cell: str) -> Any:
        """Profile this cell and show the report. It takes the flags of `torchprobe run`, such as `--trace 10:13`."""
        __tracebackhide__ = True
        return _profile(_compile_cell(shell, cell), _parse_flags(line))

    shell.register_magic_function(torchprobe, "cell")


def _parse_flags(line: str) -> dict[str, str]:
    try:
        leading, rest = split_leading(shlex.split(line, comments=True))
    except ValueError as error:
        raise UsageError(f"%%torchprobe {line}: {error}.") from None
    known, flags = [*WITH_VALUE, *SWITCHES], {}
    for word in leading:
        name, has_value, value = word[2:].partition("=")
        if name not in known:
            hint = "".join(f" Did you mean --{close}?" for close in difflib.get_close_matches(name, known, n=1))
            raise UsageError(f"%%torchprobe has no flag --{name}.{hint}")
        if not has_value:
            raise UsageError(f"--{name} needs a value.")
        flags[name.replace("-", "_")] = value
    if rest:
        raise UsageError(f"%%torchprobe takes only flags, not {rest[0]!r}. The code goes on the lines below it.")
    if "capture" in flags and not profiler_attached():
        raise UsageError("--capture needs a kernel that nsys has started. Use --trace here, which needs no nsys.")
    return flags


def _compile_cell(shell: Any, cell: str) -> Callable[[], Any]:
    """What runs the cell in the notebook's namespace, and returns the value of an expression that ends it."""
    # The magic's own line and any blank ones are put back, so that the report's line numbers are the cell's.
    skipped = "\n" * (1 + cell[: len(cell) - len(cell.lstrip())].count("\n"))
    source = skipped + shell.transform_cell(cell)
    file = shell.compile.cache(source, shell.execution_count)
    tree = shell.transform_ast(shell.compile.ast_parse(source, filename=file))
    last = tree.body.pop().value if tree.body and isinstance(tree.body[-1], ast.Expr) else ast.Constant(None)
    parts = (
        shell.compile(tree, file, "exec"),
        shell.compile(ast.fix_missing_locations(ast.Expression(last)), file, "eval"),
    )
    return partial(_run_parts, shell.user_ns, *parts)


def _run_parts(namespace: dict[str, Any], statements: Any, last_expression: Any) -> Any:
    __tracebackhide__ = True
    exec(statements, namespace)
    return eval(last_expression, namespace)


def _profile(run_cell: Callable[[], Any], flags: dict[str, str]) -> Any:
    __tracebackhide__ = True
    flags_before = dict(options.flags)
    options.flags.update(flags)
    try:
        try:
            is_disabled = options.resolve({})[0].disable
        except OptionError as error:
            raise UsageError(str(error)) from None
        if is_disabled:
            return run_cell()
        attachment = Attachment(may_have_no_steps=False)
        try:
            value = run_cell()
        except BaseException as error:
            _finish(attachment, error)
            raise
        _finish(attachment, None)
        return value
    finally:
        options.flags.clear()
        options.flags.update(flags_before)


def _finish(attachment: Attachment, error: BaseException | None) -> None:
    with harmless("showing the cell's report"):
        attachment.close(error)
        if not attachment.loop:
            say("this notebook has not imported torch, so there was nothing to profile.")
        elif (probe := attachment.loop.probe) and probe.directory:
            display(probe)
