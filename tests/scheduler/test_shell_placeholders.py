"""A placeholder in a `shell` task or a guard gives its value, or the task is refused."""

import io
import shlex

import pytest

from support.repositories import Repo
from tickwork import BadInput, TickworkError, Waiting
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


@pytest.mark.parametrize(
    ("script", "safe_form"),
    [
        ('sh -c "echo {{item}}"', "sh -c 'echo"),
        ("sh -c 'echo '{{item}}", "sh -c 'echo"),
        ("cd /; sudo -u me /bin/bash -eo pipefail -lc \\\n  \"echo '{{item}}'\"", "sh -c 'echo"),
        ('find . -exec "$SHELL" -c "ls {{item}}" \\;', "sh -c 'echo"),
        ('flock -w 5 /tmp/lock -c "echo {{item}}"', "sh -c 'echo"),
        ('su - me -c "echo {{item}}"', "sh -c 'echo"),
        ('trap "rm {{item}}" EXIT', "sh -c 'echo"),
        ('sh -c "$(echo "{{item}}")"', "sh -c 'echo"),
        ("""sh -c 'sh -c "echo {{item}}"'""", "sh -c 'echo"),
        ('if true; then eval echo "{{item}}"; fi', "Write the command itself"),
        ("""eval 'echo "{{item}}"'""", "Write the command itself"),
        ('echo "$(eval "{{item}}")"', "Write the command itself"),
        ('timeout 9 ssh -i key host ls "{{item}}"', "standard input"),
        ('[[ "{{item}}" -gt 3 ]]', "expr"),
        ("if [[ -n a && 3 -eq {{item}} ]]; then :; fi", "expr"),
        ("""bash -c '[[ "{{item}}" -gt 3 ]]'""", "expr"),
        ('echo "$(( (1 * (2 + 3)) + {{item}} ))"', "expr"),
        ("(( {{item}} > 3 ))", "expr"),
        ('let "n = {{item}}"', "expr"),
        ('declare -i n="{{item}}"', "expr"),
        ('echo "${list[{{item}}]}"', "expr"),
        ('echo "${text:0:{{item}}}"', "expr"),
        ("cat <<EOF\n$(( {{item}} ))\nEOF", "expr"),
        ("""python3 -c "print('{{item}}')" """, "sys.argv"),
        ('perl -pi -e "s/a/{{item}}/" file', "sys.argv"),
        ('awk -F, "/{{item}}/" file', "awk -v"),
        ('echo "echo {{item}}" |\n  sh', "as an argument"),
        ("bash <<EOF\necho {{item}}\nEOF", "as an argument"),
        ("cat <<EOF | ssh host\necho {{item}}\nEOF", "as an argument"),
        ("python3 - <<EOF\nprint('{{item}}')\nEOF", "as an argument"),
        ('bash <<< "echo {{item}}"', "as an argument"),
        ("(" * 5000 + "{{item}}", "Put it in a file"),
    ],
    ids=lambda text: text[:50],
)
def test_placeholder_whose_value_would_run_as_code_is_refused_with_the_safe_form(scheduler, script, safe_form):
    with pytest.raises(BadInput, match=safe_form):
        each(scheduler, script)


@pytest.mark.parametrize(
    "script",
    [
        'sh ./convert.sh "{{item}}"',
        'bash -e ./convert.sh -c "{{item}}"',
        'flock lock grep -c "{{item}}" file',
        'python3 main.py eval "{{item}}"',
        'python3 -m tool -c "{{item}}"',
        'eval "$(ssh-agent)"; echo "{{item}}"',
        'ssh -i "{{item}}" "{{item}}" uptime < "{{item}}" 2> "{{item}}"',
        """echo "{{item}}" | ssh host 'read -r name; echo "$name"'""",
        'echo "{{item}}" | grep sh | python3 -m json.tool',
        'echo "{{item}}" || sh',
        '[[ -d a ]] && ls -lt "{{item}}"',
        '[[ "{{item}}" == a* && $(wc -l < "{{item}}") -gt 3 ]]',
        'echo "$(( $(wc -c < "{{item}}") / 2 )) ${name:-{{item}}} ({{item}})"',
        'awk -f program.awk "{{item}}"',
        """perl -ne 'print' "{{item}}" """,
    ],
)
def test_placeholder_that_is_only_an_argument_is_taken(scheduler, script):
    assert each(scheduler, script).status == "pending"


def test_stored_task_whose_value_would_run_as_code_fails_before_it_does(scheduler, deployment):
    task = each(scheduler, 'echo "{{item}}"', "echo '$(touch ran)'")
    with scheduler.state.store.transaction():
        scheduler.state.store.all("UPDATE tasks SET message = ? WHERE id = ?", ['sh -c "echo {{item}}"', task.id])
    assert "would run as code" in scheduler.run(task.id).last_error
    assert not (deployment.home / "ran").exists()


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
        """sh -c 'echo "$1"' sh "{{item}}" """,
        """bash -o pipefail -c '[[ -n "{{item}}" && 4 -gt 3 ]] && echo "{{item}}"'""",
        """awk -v item="{{item}}" 'BEGIN {print item}'""",
        """python3 -c 'import sys; print(sys.argv[1])' "{{item}}" """,
        """[ "{{item}}" -gt 3 ] 2>/dev/null || echo "{{item}}" """,
        """echo "{{item}}" | sh -c 'read -r item; echo "$item"'""",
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
    assert "150,000 bytes, and the limit in a command is 128,000" in scheduler.run(task.id).last_error
    scheduler.edit(task.id, {"userMessage": "wc -c"})
    scheduler.resume(task.id)
    assert scheduler.run(task.id).result == '["150001"]'


def load(scheduler, message, **defaults):
    table = io.BytesIO(f"File Name,n\n{VALUE},1\n".encode())
    scheduler.load(table, group="g", message=message, defaults={"agent": "shell"} | defaults)
    return scheduler.list(group="g").items[0]


def test_row_fills_in_each_of_its_commands_also_for_a_copy_and_a_reply(scheduler, deployment, configure):
    configure(agents={"mine": {"command": ["sh", "-c", "cat; echo; cat made"]}})
    repository, say = Repo(deployment.home / "project", {"a": "a"}), 'echo "{{file_name}}"'
    commands = {"if": say, "ifChanged": say, "setup": f"{say} > made", "check": 'grep -qF "{{file name}}"'}
    row = load(scheduler, "Read", agent="mine", worktree=True, workdir=str(repository.path), **commands)
    for task in (row, scheduler.copy(row.id)):
        assert list(filter(None, scheduler.run(task.id).result.split("\n"))) == ["Read", *[VALUE] * 3]
    assert scheduler.run(scheduler.reply(row.id, "More").id).result == f"More\n{VALUE}"
    assert not list(deployment.home.rglob("ran"))


@pytest.mark.parametrize(
    ("guard", "cause"),
    [("cat {{fiel}}", "no column"), ("cat '{{n}}'", "single quotes"), ('sh -c "cat {{n}}"', "run as code")],
)
def test_guard_that_a_row_cannot_fill_safely_is_refused_in_a_load_and_an_edit(scheduler, guard, cause):
    with pytest.raises(BadInput, match=cause):
        load(scheduler, "echo {{n}}", **{"if": guard})
    load(scheduler, "echo {{n}}")
    with pytest.raises(BadInput, match=cause):
        scheduler.edit_group("g", {"if": guard})


def test_braces_of_another_program_stay_and_an_approval_shows_the_values(scheduler):
    row = load(scheduler, "cat; : {{n}}", ask=["run"])
    scheduler.edit(row.id, {"if": """echo '{{range .}}{{end}}' "{{n}}" """})
    with pytest.raises(Waiting):
        scheduler.drain()
    (approval,) = scheduler.approvals()
    assert approval.arguments["values"] == {"n": "1"}
    scheduler.approve(approval.id)
    assert scheduler.run(row.id).result == "{{range .}}{{end}} 1"
    plain = scheduler.create({"agent": "shell", "userMessage": "cat", "if": "echo '{{n}}'"})
    assert scheduler.run(plain.id).result == "{{n}}"


def test_item_fills_in_its_guards(scheduler):
    parent = scheduler.create({"agent": "shell", "userMessage": """echo '[{"n": 1}, {"n": 2}]'"""})
    fields = {"agent": "remind", "userMessage": "Take", "after": [parent.id], "each": True}
    task = scheduler.create(fields | {"if": '[ "{{item.n}}" -gt 1 ] && echo "{{item.n}}"'})
    assert scheduler.run(task.id).result == '[null,"Take\\n\\n2"]'
    mistyped = scheduler.create(fields | {"if": 'test -n "{{item.m}}"'})
    assert "No item has {{item.m}}" in scheduler.run(mistyped.id).last_error
    with pytest.raises(BadInput, match="single quotes"):
        scheduler.create(fields | {"check": "grep '{{item}}'"})


def test_delivery_fills_in_its_guards_and_reaches_a_program_uncut(scheduler, configure):
    webhook = {"agent": "shell", "userMessageTemplate": 'cat; echo "{{body.text}}" | wc -c'}
    configure(webhooks={"push": webhook | {"if": 'echo "{{body.ref}} "'}, "bad": webhook | {"if": "eval {{body}}"}})
    body = {"ref": VALUE, "text": "x" * 50_000}
    seq = webhooks.deliver(scheduler.state, "push", scheduler.state.settings.webhooks["push"], body, {})
    assert scheduler.run(scheduler.view(seq).id).result == f"{VALUE}50001"
    assert "run as code" in next(webhooks.problems(scheduler.state))
