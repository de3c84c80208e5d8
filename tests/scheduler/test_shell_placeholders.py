"""A placeholder in a `shell` task gives its value, or the task is refused."""

import io
import shlex

import pytest

from tickwork import BadInput, TickworkError
from tickwork.scheduler import webhooks

VALUE = "it's $(touch ran) *"
PRINT_VALUE = f"echo {shlex.quote(VALUE)}"


def each(scheduler, script, listing=PRINT_VALUE):
    parent = scheduler.create({"agent": "shell", "userMessage": listing})
    return scheduler.create({"agent": "shell", "userMessage": script, "after": [parent.id], "each": True})


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        ("echo '{{item}}'", "single quotes"),
        ("""echo "it's" '{"a": "{{item}}"}'""", "single quotes"),
        ("""echo "$(echo '{{item}}')" """, "single quotes"),
        ("""echo "`echo '{{item}}'`" """, "single quotes"),
        ("""python3 -c 'print("{{item}}")'""", "single quotes"),
        ("""flock lock python3 -c 'print("{{item}}")'""", "single quotes"),
        ("sh ./a.sh '{{item}}'", "single quotes"),
        ("./a.sh '{{item}}'", "single quotes"),
        ("echo $'\\'{{item}}'", "single quotes"),
        ("cat <<EOF\nit's\nEOF\necho '{{item}}'", "single quotes"),
        ("cat <<<a\necho a#b '{{item}}'", "single quotes"),
        ("cat <<'EOF'\n{{item}}\nEOF", "Write <<EOF"),
        ('echo "${{item}}"', r"right after \$"),
        ('echo "a\\{{item}}"', r"right after \\"),
    ],
)
def test_placeholder_that_would_give_the_name_of_its_variable_is_refused(scheduler, script, cause):
    with pytest.raises(BadInput, match=cause):
        each(scheduler, script)


def test_placeholder_that_is_accepted_gives_its_value_as_text(scheduler, deployment):
    scripts = [
        """echo "{{item}}" """,
        """: "it's"; echo ''"{{item}}"''""",
        """# don't '{{item}}'\necho "{{item}}" # won't""",
        """: \\'; echo "$(echo "{{item}}")"; : \\'""",
        """echo "'{{item}}'" | sed "s/^.//; s/.$//" """,
        "cat <<-EOF | tail -n 1\n\tit's\n\t{{item}}\n\tEOF\n: 'a'",
        """/bin/sh -e -c 'echo "{{item}}"'""",
        """flock -w 5 /dev/null -c 'echo "{{item}}"'""",
        """eval 'echo "{{item}}"'""",
        """sh <<'EOF'\necho "{{item}}"\nEOF""",
    ]
    task = each(scheduler, "\n".join(scripts))
    assert scheduler.run(task.id).result == '["' + "\\n".join([VALUE] * len(scripts)) + '"]'
    assert not (deployment.home / "ran").exists()


def test_rows_edits_and_webhooks_are_held_to_the_same(scheduler, configure):
    def load(agent):
        return scheduler.load(
            io.BytesIO(b"url\nit's\n"), group="g", message="echo '{{url}}'", defaults={"agent": agent}
        )

    with pytest.raises(BadInput, match="single quotes"):
        load("shell")
    load("remind")
    with pytest.raises(BadInput, match="single quotes"):
        scheduler.edit_group("g", {"agent": "shell"})
    scheduler.edit_group("g", {"agent": "shell", "userMessage": 'echo "{{url}}" "{{url}}"'})
    with pytest.raises(BadInput, match="single quotes"):
        scheduler.edit_group("g", {"userMessage": "echo x'{{url}}'"})
    configure(webhooks={"push": {"agent": "shell", "userMessageTemplate": "echo '{{body}}'"}})
    assert "single quotes" in next(webhooks.problems(scheduler.state))
    with pytest.raises(TickworkError, match="single quotes"):
        webhooks.deliver(scheduler.state, "push", scheduler.state.settings.webhooks["push"], "main", {})


def test_item_too_large_for_a_variable_fails_with_the_limit_and_can_be_read_from_standard_input(scheduler):
    largest = each(scheduler, 'echo "{{item}}" | wc -c', "printf %0128000d 0")
    assert scheduler.run(largest.id).result == '["128001"]'
    task = each(scheduler, 'echo "{{item}}" | wc -c', "printf %0150000d 0")
    assert "150,000 bytes, and the limit in a shell task is 128,000" in scheduler.run(task.id).last_error
    scheduler.edit(task.id, {"userMessage": "wc -c"})
    scheduler.resume(task.id)
    assert scheduler.run(task.id).result == '["150001"]'
