"""From errors and signals to a message and an exit status."""

import signal
import sqlite3
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import click

from feint.core.errors import InputError
from feint.core.text import printable
from feint.core.user_code import is_users

BAD_INPUT, CRASH = 2, 3


class _Terminated(KeyboardInterrupt):
    pass


def _terminate(*_: object) -> None:
    raise _Terminated


@contextmanager
def exit_statuses() -> Iterator[None]:
    try:
        with ExitStack() as stack:
            if threading.current_thread() is threading.main_thread():
                stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, _terminate))
            yield
        return
    except (BrokenPipeError, click.ClickException, click.exceptions.Exit, click.Abort):
        raise
    except KeyboardInterrupt as error:
        status = 128 + (signal.SIGTERM if isinstance(error, _Terminated) else signal.SIGINT)
        message = "stopped; what was finished is kept, and the same command resumes"
    except InputError as error:
        message, status = str(error), BAD_INPUT
        _show(_users_frames(error.__cause__))
    except (Exception, SystemExit) as error:  # users' code may call sys.exit, and 0 would read as a pass
        if isinstance(error.__context__, BrokenPipeError):  # rich exits when its reader has gone
            raise
        frames = _users_frames(error)
        if isinstance(error, OSError | sqlite3.DatabaseError) and not frames:
            message, status = f"{error}; once that is mended, the same command resumes", BAD_INPUT
        else:
            _show(
                [*frames, *traceback.format_exception_only(error)]
                if frames
                else traceback.format_exception(error)
            )
            message, status = "your code raised the error above" if frames else "the run crashed", CRASH
    click.echo(f"error: {printable(message, lines=True)}", err=True)
    sys.exit(status)


def _users_frames(error: BaseException | None) -> list[str]:
    """The traceback from where the user's own code was entered; empty if it never was."""
    frames = traceback.extract_tb(error.__traceback__) if error else []
    start = next((number for number, frame in enumerate(frames) if is_users(frame.filename)), None)
    return (
        []
        if start is None
        else ["Traceback (most recent call last):\n", *traceback.format_list(frames[start:])]
    )


def _show(lines: list[str]) -> None:
    click.echo(printable("".join(lines), lines=True), err=True, nl=False)
