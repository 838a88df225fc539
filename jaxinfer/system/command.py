"""How every command starts and ends: short errors and quiet exits. It imports no JAX."""

import gc
import io
import logging
import os
import signal
import sys
from collections.abc import Callable
from typing import NoReturn


def run_command(main: Callable[[], int | None], needs_torch: bool = False) -> NoReturn:
    """Exits with what `main` returns, or 1 after a refusal, 130 after Ctrl-C and 141 on a closed pipe."""
    if not needs_torch:  # transformers takes seconds to import PyTorch wherever it finds it
        sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    # transformers would advise installing PyTorch, which we do not need.
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    gc.set_threshold(50_000)  # at the default of 700, collections take a fifth of the imports' time
    logger = logging.getLogger("jaxinfer")
    logger.handlers, logger.propagate = [logging.StreamHandler()], False
    logger.setLevel(logging.INFO)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a model may write what the locale cannot
    try:
        status = main()
        sys.stdout.flush()
    except ValueError as error:
        sys.exit("error: " + " ".join(str(error).splitlines()))
    except KeyboardInterrupt:
        # Exiting waits for the step or compilation under way. A second Ctrl-C does not.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        status = 130
    except BrokenPipeError:
        # Python flushes standard output once more as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = 141
    sys.exit(status)
