"""The git tools: the history and the changes of the working directory, whose configuration is not trusted."""

import asyncio
import re
from datetime import date, datetime, time, timedelta
from pathlib import Path
from typing import Annotated, Self

from ...common import limits
from ...common.arguments import Arguments, about
from ...common.text import CUT_MARK
from ..turn import attempt, children
from ..worktrees import repository
from ..worktrees.repository import PLAIN_DIFF
from . import credentials
from .tool import Refused, ToolContext, built_in
from .workspace import Workspace, left_out

GIT_S = 30
_LISTING_CHARS = 4 * limits.MIB
"""The limit on output that is only counted or filtered, and not shown."""
_SETTINGS = (
    *repository.INERT,
    "core.quotePath=false",
    "core.bigFileThreshold=16m",
    "color.ui=false",
    "color.status=false",
    "diff.autoRefreshIndex=false",
    "log.follow=false",
    "status.relativePaths=true",
)
_DIFF = ("--relative", *PLAIN_DIFF, "--ignore-submodules=all")
_LOG = ("--no-notes", "--no-use-mailmap", "--encoding=UTF-8", "--date=format-local:%a %Y-%m-%d %H:%M")
_STAT = ("--stat=200", "--stat-graph-width=6")
# One commit of a thousand files must not crowd out the others.
_FILES = (*_STAT, "--stat-count=20")
_HEADING = "%h %cd %an <%ae>%d%n%w(0,4,4)%B"
_CHANGED = re.compile(r"^ (\d+) files? changed(?:, \d.*)?$", re.MULTILINE)
_UNIT_S = {"minute": 60, "hour": 3600, "day": 86_400, "week": 604_800, "month": 2_592_000, "year": 31_536_000}
_AGO = re.compile(rf"(\d{{1,4}})[ .]*({'|'.join(_UNIT_S)})s?([ .]ago)?")


class _Git:
    """Git, confined to one path of the working directory.

    `asked` is the path's pathspec, and `scope` is the same without hidden and key files. `whole` says that the path is
    the top of the repository.
    """

    def __init__(self, context: ToolContext, path: str) -> None:
        space = Workspace(context)
        inside = space.locate(path)
        self._root = space.root
        # A session's own directory must not find a repository above the state directory, such as one of dotfiles.
        above = [folder for folder in space.root.parents if not space.scratch or space.checkouts in folder.parents]
        top = next((folder for folder in (space.root, *above) if (folder / ".git").exists()), None)
        if top is None:
            raise Refused(f"The working directory {space.root} is not in a git repository.")
        self._top = top
        self._filters: set[str] = set()
        self.whole = space.root / inside == top
        self.asked = ["--", f":(literal){inside}"]
        self.scope = [*self.asked, ":(exclude,glob)**/.*", ":(exclude,glob)**/.*/**"]
        self.scope += [f":(exclude,glob,icase)**/{name}" for name in credentials.NAMES]
        folded = Path(str(space.root).casefold())
        self.scope += [
            f":(exclude,literal,icase){Path(closed).relative_to(folded)}"
            for closed in space.closed
            if Path(closed).is_relative_to(folded)
        ]
        # A sandboxed command could have made this `.git`, as a pointer to any other repository.
        self._sandbox = context.sandbox if top == space.root else None
        self._env = repository.environment(context.environment()) | {"TZ": attempt.tz_variable(context.zone_name())}
        self._options = ["--no-pager", *(part for setting in _SETTINGS for part in ("-c", setting))]

    @classmethod
    async def open(cls, context: ToolContext, path: str) -> Self:
        self = await asyncio.to_thread(cls, context, path)
        # Git checks the owner only of a repository that it finds by itself.
        await self.run("rev-parse", "--git-dir")
        self._options += [f"--git-dir={self._top / '.git'}", f"--work-tree={self._top}"]
        # No switch turns filters off, so each one is blanked by name.
        filters = await self.run("config", "--name-only", "--get-regexp", repository.PROGRAM_SETTINGS, may_miss=True)
        if "\ufffd" in filters or filters.endswith(CUT_MARK):
            raise Refused("The repository configures filters that cannot be turned off, so git was not run.")
        self._options += [f"--config-env={key}={repository.EMPTY}" for key in filters.split("\n") if key]
        self._filters = {key.partition(".")[2].rpartition(".")[0] for key in filters.split("\n")}
        await self._exclude_state_directories()
        return self

    async def _exclude_state_directories(self) -> None:
        markers = [f":(glob)**/{name}" for name in (credentials.STORE, *credentials.BESIDE_STORE)]
        # The NUL after each name arrives as U+FFFD.
        tracked = (await self.run("ls-files", "-z", "--", *markers, limit=_LISTING_CHARS)).split("\ufffd")
        folders = {Path(name).parent for name in tracked} - {Path()}
        found = await asyncio.to_thread(
            lambda: [folder for folder in folders if credentials.is_state_directory(str(self._root / folder))]
        )
        self.scope += [f":(exclude,literal){folder}" for folder in found]

    async def run(self, *arguments: str, may_miss: bool = False, limit: int = 2 * limits.TOOL_OUTPUT_CHARS) -> str:
        """With `may_miss`, exit code 1 means that nothing was found."""
        variables = ["env", *map("=".join, self._env.items())] if self._sandbox else []
        ended = await children.run(
            [*variables, "git", *self._options, *arguments],
            cwd=self._root,
            env=self._env,
            limit=limit,
            timeout_s=GIT_S,
            sandbox=self._sandbox,
        )
        if ended.timed_out:
            raise Refused(f"git was stopped after {GIT_S} s. Ask for a narrower path or time.")
        if ended.code and not (may_miss and ended.code == 1):
            raise Refused(f"git failed: {ended.stderr.strip()}")
        return ended.stdout

    async def doubts(self) -> str:
        """A note on the files that may only look changed, because comparing them would need their filter."""
        if not any(self._filters):
            return ""
        listed = await self.run("diff-files", "-z", "--name-only", *_DIFF, *self.scope)
        if not (touched := listed.split("\ufffd")[:-1]):
            return ""
        fields = (await self.run("check-attr", "-z", "filter", "--", *touched, limit=_LISTING_CHARS)).split("\ufffd")
        names = [path for path, name in zip(fields[::3], fields[2::3], strict=False) if name in self._filters]
        return f"\n[Git's filters are not run here, so these may be unchanged: {', '.join(names)}]" if names else ""

    async def commit(self, name: str) -> str:
        """The hash of a commit. A colon is refused, because it would name a file or a tree outside the scope."""
        if ":" not in name and not name.startswith(("-", "^")):
            found = await self.run("rev-parse", "--verify", "--quiet", f"{name}^{{commit}}", may_miss=True)
            if found.strip().isalnum():
                return found.strip()
        raise Refused(f"{name} is not a commit here. Give one hash, branch or tag, or a form such as HEAD~2.")


Scope = Annotated[str, about("Only this file or folder.")]
Revision = Annotated[str | None, about("A hash, branch or tag.")]


class LogArguments(Arguments):
    since: Annotated[str | None, about("2027-01-31, 2027-01-31T09:00, yesterday or 3 days ago.")] = None
    until: Annotated[str | None, about("As since. A day is included whole.")] = None
    author: Annotated[str | None, about("Part of a name or address, or: me")] = None
    branch: Annotated[str | None, about("Default: all branches.")] = None
    path: Scope = "."
    limit: Annotated[int, about("The most commits. Default 50.", ge=1, le=1000)] = 50


class DiffArguments(Arguments):
    commit: Revision = None
    base: Annotated[str | None, about("What to compare with, if not the commit before.")] = None
    path: Scope = "."


class StatusArguments(Arguments):
    path: Scope = "."


def moment(text: str, now: datetime, time_of_day: time) -> int:
    """Parse a time into epoch seconds. Git would give a bare date the current hour, and take any nonsense for now."""
    word = text.strip().lower()
    days = {"today": now.date(), "yesterday": now.date() - timedelta(days=1)}
    if word == "now":
        return int(now.timestamp())
    if ago := _AGO.fullmatch(word):
        return int(now.timestamp()) - int(ago[1]) * _UNIT_S[ago[2]]
    try:
        if word in days or len(word) <= len("2027-01-31"):
            instant = datetime.combine(days.get(word) or date.fromisoformat(word), time_of_day)
        else:
            instant = datetime.fromisoformat(word.upper())
        return int(instant.replace(tzinfo=instant.tzinfo or now.tzinfo).timestamp())
    except (ValueError, OverflowError):
        raise Refused(f"{text} is not a time. Write it like {now:%Y-%m-%dT%H:%M}, yesterday or 3 days ago.") from None


async def _log(context: ToolContext, arguments: LogArguments) -> str:
    git = await _Git.open(context, arguments.path)
    now = datetime.now(attempt.zone(context.zone_name()))
    options = [f"--max-count={arguments.limit + 1}"]
    if arguments.since:
        options.append(f"--max-age={max(0, moment(arguments.since, now, time.min))}")
    if arguments.until:
        options.append(f"--min-age={max(0, moment(arguments.until, now, time.max))}")
    if author := arguments.author:
        if author.lower() == "me":
            author = (await git.run("config", "user.email", may_miss=True)).strip()
        if not author:
            raise Refused("git has no user.email here, so it does not know who me is. Name an author, or none.")
        options += ["--fixed-strings", "--regexp-ignore-case", f"--author={author}"]
    if git.whole:
        # Merges, and commits of hidden files alone, are activity too.
        options += ["--full-history", "--sparse"]
    if arguments.branch:
        options.append(await git.commit(arguments.branch))
    else:
        options += ["--ignore-missing", "--branches", "--remotes", "HEAD"]
    # The commits are chosen and counted with all of their files, and then shown with the visible ones.
    totals = await _commits(git, "", "--shortstat", *options, *git.asked)
    if not totals:
        return "(no commits match)"
    chosen = list(totals)[: arguments.limit]
    exactly = ("--no-walk=unsorted", "--full-history", "--sparse", *chosen)
    commits = await _commits(git, _HEADING, *_FILES, *exactly, *git.scope)
    shown = [text + left_out(_changed(totals[name]) - _changed(text)) for name, text in commits.items()]
    if len(totals) > arguments.limit:
        shown.append("[There are older commits. Raise limit, or set until.]")
    return "\n\n".join(shown)


async def _commits(git: _Git, heading: str, *options: str) -> dict[str, str]:
    """What `git log` says of each commit, by its hash, without blank lines."""
    output = await git.run("log", *_DIFF, *_LOG, f"--format=%x1e%H%n{heading}", *options, limit=_LISTING_CHARS)
    commits = (commit.split("\n") for commit in f"\n{output}".split("\n\x1e")[1:])
    return {name: "\n".join(filter(str.strip, lines)) for name, *lines in commits if lines}


def _changed(stat: str) -> int:
    """The number of files in git's summary line."""
    counts = _CHANGED.findall(stat)
    return int(counts[-1]) if counts else 0


def _without_keys(patch: str) -> str:
    """Hide a patch whose content is a key. The pathspec excludes key files only by name."""
    heading, _, rest = patch.partition("\n")
    hunks = rest.partition("\n@@")[2].partition("\n")[2]
    if credentials.has_key_text(heading.rstrip('"'), re.sub(r"(?m)^[-+ ]", "", hunks)):
        return f"{heading}\n[Not shown: it holds a key.]\n"
    return patch


async def _diff(context: ToolContext, arguments: DiffArguments) -> str:
    git = await _Git.open(context, arguments.path)
    commits = [await git.commit(name) for name in (arguments.base, arguments.commit) if name]
    if arguments.commit and not arguments.base:
        command = ["show", *_LOG, f"--format={_HEADING}", "--diff-merges=first-parent", *commits]
    elif commits:
        command = ["diff", *commits]
    else:
        head = await git.run("rev-parse", "--verify", "--quiet", "HEAD", may_miss=True)
        command = ["diff", head.strip() or "--cached"]
    output = await git.run(*command, *_DIFF, *_STAT, "--patch", *git.scope)
    total = await git.run(*command, *_DIFF, "--shortstat", *git.asked)
    summary, *patches = re.split(r"(?m)^(?=diff --(?:git|cc) )", output)
    note = left_out(_changed(total) - _changed(summary))
    note += "" if arguments.commit else await git.doubts()
    if not output:
        return note.strip() or "(no changes)"
    # The note goes before the patches, whose end may be cut.
    return (f"{summary.rstrip()}{note}\n\n" if note else summary) + "".join(map(_without_keys, patches))


async def _status(context: ToolContext, arguments: StatusArguments) -> str:
    git = await _Git.open(context, arguments.path)
    options = ("--short", "--branch", "--untracked-files=normal", "--ignore-submodules=all")
    output = await git.run("status", *options, *git.scope, limit=_LISTING_CHARS)
    total = await git.run("status", *options, *git.asked, limit=_LISTING_CHARS)
    answer = output.rstrip("\n") + left_out(total.count("\n") - output.count("\n")) + await git.doubts()
    return answer if "\n" in answer else f"{answer}\n(no changes)"


TOOLS = (
    built_in("read", "git.log", "List commits, newest first, with the files that each changed.", LogArguments, _log),
    built_in(
        "read",
        "git.diff",
        "Show the changes of a commit or, without one, the uncommitted changes.",
        DiffArguments,
        _diff,
    ),
    built_in("read", "git.status", "Show the branch, and the changed and untracked files.", StatusArguments, _status),
)
