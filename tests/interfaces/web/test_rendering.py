import re

import pytest

from tickwork.interfaces.web import markdown, pages
from tickwork.scheduler.requests.lookup import Part


@pytest.mark.parametrize(
    "reply",
    [
        "<script>alert(1)</script> <img src=x onerror=alert(1)>",
        "[a](javascript:alert(1)) [b](JaVaScRiPt&colon;alert(1)) <data:text/html,x> [c](/sign-in) [d](//example.com)",
        '![" onload="x](https://example.com/a.png "t") ![](data:image/png;base64,AA)',
        '```" onmouseover="x\ncode\n```',
        "| a |\n|--:|\n| <b>1 |",
    ],
)
def test_reply_makes_only_inert_tags(reply):
    tags = re.findall("<[^>]*>", markdown.as_html(reply))
    link = '<a href="https://[^"]*" rel="noreferrer" target="_blank">'
    assert all(re.fullmatch(rf'</?(p|a|pre|code|table|thead|tbody|tr|th|td)( class="[^"]*")?>|{link}', t) for t in tags)


def test_reply_that_is_far_too_much_work_is_shown_as_text(visitor, scheduler, model):
    table = "|a" * 250 + "\n" + "|-" * 250 + "\n" + "x\n" * 250 + "\n"
    model.script = [table * 20 + "the end"]
    task = scheduler.run(scheduler.create({"userMessage": "go"}).id)
    page = visitor.get(f"/tasks/{task.id}/runs/{scheduler.runs(task.id).items[0].id}").html
    assert "<table" not in page and "the end" in page


def test_diff_tells_a_header_from_a_line_that_looks_like_one():
    header = "diff --git a/my b/notes b/my b/notes\nindex 1..2 100644\n--- a/my b/notes\n+++ b/my b/notes\n"
    diff = pages.parse_patch(f"{header}@@ -1,2 +1,2 @@\n--- gone\n+++ new\n same")
    (file,) = diff.files
    assert (file.name, diff.whole) == ("my b/notes", True)
    assert [kind for kind, _ in file.lines] == ["hunk", "removed", "added", "same"]
    long = pages.parse_patch(f"{header}@@ @@" + "\n+x" * pages.MOST_LINES)
    assert not long.whole and long.files[0].count("added") < pages.MOST_LINES


def test_chain_that_forks_and_joins_keeps_a_lane_open_for_each_line():
    after = {"root": [], "left": ["root"], "right": ["root"], "join": ["left", "right"]}
    rows = pages.lay_out([Part(name, name, 0, ups, "success", "waiting", None, None) for name, ups in after.items()])
    assert [(row.lane, row.joined, row.passing) for row in rows] == [
        (0, [], []),
        (1, [0], [0]),
        (0, [0], [1]),
        (0, [1, 0], []),
    ]


def test_controls_are_visible_on_a_page_and_survive_the_form(visitor, scheduler):
    message = "<textarea>a\x1b[2J\u202eb</textarea>"
    task = scheduler.create(
        {"userMessage": message, "agent": "remind", "schedule": {"kind": "every", "everyMs": 60_000}}
    )
    page = visitor.get(f"/tasks/{task.id}")
    assert "a\\u001b[2J\\u202eb" in page.text and not {"\x1b", "\u202e"} & set(page.html)
    fields = visitor.get(path := f"/tasks/{task.id}/edit").fields()
    visitor.post(path, **fields | {"userMessage": fields["userMessage"] + "!"})
    assert scheduler.get(task.id).user_message == message + "!"
