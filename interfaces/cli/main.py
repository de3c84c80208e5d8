"""Where the `tickwork` command starts. Most of a quick command's time goes to loading its modules."""

import gc


def main() -> None:
    # Modules last as long as the process. Searching them for garbage, now and at exit, would only waste time.
    gc.disable()
    from .commands import run

    gc.freeze()
    # A tick makes thousands of short-lived tuples, and hardly a cycle.
    gc.set_threshold(10_000)
    gc.enable()
    try:
        run()
    finally:
        gc.freeze()
