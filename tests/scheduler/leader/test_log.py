import json
import re
import subprocess
import sys

import pytest

from tickwork.scheduler.log import Log

ERROR = "é \x1b[2J \x9b2J \x7f \n \x85 \u2028 \u202e \u2066"


@pytest.mark.parametrize("as_json", [False, True])
def test_outside_text_reaches_a_terminal_as_one_line_with_no_control(capfd, as_json):
    log = Log(verbose=True, json=as_json)
    log.write("warning", "run_failed", error=ERROR)
    log.close()
    line = capfd.readouterr().err.removesuffix("\n")
    assert line.isprintable() and "é" in line
    assert (json.loads(line)["error"] if as_json else json.loads(line.partition("error=")[2])) == ERROR


def test_line_has_the_time_the_level_the_event_and_the_fields_that_are_set(capfd):
    log = Log(verbose=True)
    log.write_all([("info", "run_started", {"task": "t-1", "attempt": 1, "message": None, "empty": ""})])
    log.close()
    stamp = r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{3}[+-]\d{4}"
    assert re.fullmatch(f'{stamp} info run_started task=t-1 attempt=1 empty=""\n', capfd.readouterr().err)


def test_program_that_logs_goes_on_and_ends_while_nobody_reads_and_its_root_logger_is_untouched():
    program = """
import logging
from tickwork.scheduler.log import Log
log = Log(verbose=True)
for number in range(2000):
    log.write("error", "run_failed", error="x" * 1000)
print(logging.root.handlers, logging.getLogger("tickwork").handlers)
"""
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE, stderr=subprocess.PIPE) as host:
        assert host.wait(60) == 0
        assert host.stdout.read() == b"[] []\n"
