"""The entry point of the `tickwork` command. It tunes the garbage collector, since imports dominate a quick command."""

import gc


def main() -> None:
    # Modules live as long as the process, so scanning them for garbage, now and at exit, would only waste time.
    gc.disable()
    from .commands import run

    gc.freeze()
    # A tick makes thousands of short-lived tuples and almost no reference cycles, so collect less often.
    gc.set_threshold(10_000)
    gc.enable()
    try:
        run()
    finally:
        gc.freeze()
