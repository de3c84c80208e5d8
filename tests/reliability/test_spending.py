"""The day's limit holds with hundreds of calls in flight, and with leaders and workers killed among them."""

import subprocess
import threading
from contextlib import suppress

import psutil

from support.model_server import metered
from support.servers import eventually


def test_daily_limit_is_passed_by_at_most_one_call(deployment, scheduler, configure, model):
    priced = {"url": model.url, "inputUsdPerMtok": 1, "outputUsdPerMtok": 5, "maxConcurrent": 1000}
    configure(agents={"default": priced}, budget={"dailyUsd": 5}, tasks={"backoffMaxMs": 10})
    answering = threading.Event()

    def answer(request):
        """Short answers lower the output limit. The long ones after them are billed, and then kept back."""
        short = len(model.requests) <= 100
        whole = metered(input=len(str(request)) * 3 // 4, output=5 if short else 5000)
        return lambda handler: (whole(handler), short or answering.wait(100))

    model.script = answer
    for group in ("a", "b"):
        scheduler.create_many(({"userMessage": "row", "maxAttempts": 9} for _ in range(500)), group=group)
    command = [deployment.executable, "task", "run", "--group"]
    leaders = [subprocess.Popen([*command, group], env=deployment.env, stdout=subprocess.DEVNULL) for group in "ab"]
    try:
        eventually(lambda: len(model.ledger) >= 200)
        for child in psutil.Process(leaders[0].pid).children():
            with suppress(psutil.NoSuchProcess):
                if "spawn_main" in " ".join(child.cmdline()):
                    child.kill()
    finally:
        for leader in leaders:
            leader.kill()
            leader.wait()
        answering.set()
    assert "budget.dailyUsd" in deployment.run("task", "run", "--all-pending", code=1).stderr

    billed = [(charge.input + 5 * charge.output) / 1e6 for charge in model.ledger]
    recorded = sum(run.cost_usd or 0 for run in scheduler.runs(limit=10**6).items)
    assert sum(billed) < 0.8 * 5 + max(billed)
    assert recorded >= max(sum(billed), 0.8 * 5) - 1e-6
