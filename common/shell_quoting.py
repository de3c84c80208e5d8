"""Refuse a placeholder that a shell would not expand, or whose value would run as code.

A placeholder becomes a variable, such as `${TICKWORK_VALUE_1}`. In single quotes, the shell does not expand it. In a
word that is itself a script, as after `sh -c` or `eval`, the shell parses the value a second time, as code.
"""

import re
from collections.abc import Sequence
from functools import lru_cache

from .errors import BadInput

# Sentinels for a placeholder that the shell expands, and for one that it does not. No stored text has these characters.
_VALUE = "\0"
_UNEXPANDED = "\ud800"
_OUTPUT = "\ud801"
"""The sentinel for the output of a command that was given a value, as in `$(echo "{{name}}")`."""

# The patterns are compiled at first use, and cached by `re`: compiling them here would slow every command.
_IN_TEXT = r"""(?P<escaped> \\. ) | (?P<arithmetic> \$\( (?=\() | \$\[ ) | \$\( | \$\0 | ` """
_TEXT_TOKEN = rf"(?sx) {_IN_TEXT} | ."
_CODE_TOKEN = rf"""(?sx)
    {_IN_TEXT} | (?P<bare_arithmetic> \( (?=\() ) | [<>]?\(
    | (?P<comment> (?<![^\s;&|(]) \#[^\n]* )
    | (?P<literal> '[^']*' | \$'(?:\\.|[^'\\])*' )
    | <<< | <<-?[ \t]*(?P<quote>['"\\]?)(?P<last_line>[A-Za-z_][\w.-]*)['"]?
    | (?P<redirection> (?: (?<!\S)\d | & )? [<>][<>&|]? )
    | (?P<separator> && | \|\| | \|& | [;&|)\n] ) | ."""
_LINE_END = r"(?<!\\)\n|\Z"
_SUBSTITUTIONS = {"$(": ")", "<(": ")", ">(": ")", "(": ")", "`": "`"}

# These patterns match the words of one command, joined so that a space follows each word.
_START = r"^ (?: (?: \w+=\S* | if|then|elif|else|while|until|do | [!{] | time|command|builtin|exec ) [ ] )*+"
_WRAPPED = rf"""{_START} (?: (?:\S*/)?
    (?: sudo|doas|env|nice|ionice|nohup|setsid|stdbuf|timeout|flock|xargs|sshpass|docker|podman|kubectl|uv )
    [ ] (?:\S+[ ])*? )? (?:\S*/)?"""
_SHELL = r"(?: (?:a|ba|da|k|z)?sh | \$\{?SHELL\}? )"
_SSH = r"ssh [ ] (?: -\w*[BbcDEeFIiJLlmOopQRSWw] [ ] \S+[ ] | -\S+[ ] )*+ \S+[ ]"
_FLAGS = r"(?: (?: [-+]\w*[oO] [ ] \w+ | [-+]\S* ) [ ] )*"
_BEFORE_A_SCRIPT = rf"""(?x)
    (?: (?<![^ /]) {_SHELL} [ ] (?={_FLAGS} -[a-zA-Z]*c) {_FLAGS}
    | (?<![^ /]) flock [ ] (?: -\S+[ ] | [\d.]+[ ] )* (?:\S+[ ])? (?:-c|--command) [ ]
    | {_WRAPPED} (?:su|runuser|sg|script|nix-shell) [ ] (?: (?!--[ ]) \S+[ ] )* (?:-[a-z]*c|--command|--run) [ ]
    | {_START} trap [ ] ) $"""
_BEFORE_A_PROGRAM = rf"""(?x)
    (?<![^ /]) (?: python[\d.]* [ ] {_FLAGS} -[A-Za-z]*c [ ]
    | (?:perl|ruby|lua|osascript|Rscript) [ ] (?:-\S+[ ])* -\w*[eE] [ ]
    | node [ ] {_FLAGS} (?:-[ep]+|--eval|--print) [ ] | php [ ] {_FLAGS} -r [ ]
    | [gmn]?awk [ ] (?: -[Fv][ ]?\S+[ ] )* ) $"""
_JOINS_ITS_ARGUMENTS = rf"(?x) {_START} eval[ ] | {_WRAPPED} (?: watch[ ] | {_SSH} )"
_BEFORE_ARITHMETIC = rf"""(?x)
    {_START} (?: let[ ] | (?:declare|typeset|local) [ ] -\w*i
    | \[\[ [ ] (?:\S+[ ])* -(?:eq|ne|[lg][te]|v) [ ] $ )"""
_COMPARISON = "-(eq|ne|[lg][te])"
_INDEX_OR_OFFSET = r"\$\{[#!]?\w+(\[[^]]*|(\[[^]]*\])?:(?![-=?+])[^}]*)\0|^\w+\[[^]]*\0[^]]*\]\+?="
_READS_A_SCRIPT = rf"(?x) {_WRAPPED} {_SHELL} [ ] (?: {_FLAGS} $ | {_FLAGS} -\w*s[ ] )"
_READS_A_PROGRAM = rf"""(?x)
    {_WRAPPED} (?: (?:python[\d.]*|perl|ruby|node|php) [ ] (?:-[a-zA-Z][ ])* (?:$|-[ ])
    | at[ ] | {_SSH} (?: {_SHELL} (?:[ ]|_)(?:-s[ ].*)? )? $ )"""

_NOT_EXPANDED = "A placeholder stands for a variable, which the shell does not expand"
_RUNS = "A placeholder's value would run as code"
_IN_A_SCRIPT = f"""{_RUNS} in the script of another shell. Put that in single quotes: sh -c 'echo "{{{{name}}}}"'"""
_IN_A_PROGRAM = (
    f"{_RUNS} in the text of a program. Pass it as an argument: "
    """python3 -c 'import sys; print(sys.argv[1])' "{{name}}", or awk -v name="{{name}}" '{print name}'"""
)
_IN_A_COMMAND_LINE = (
    f"""{_RUNS} after eval, watch or ssh. Write the command itself, or send the value on standard input: """
    """echo "{{name}}" | ssh HOST 'read -r name; echo "$name"'"""
)
_ON_STANDARD_INPUT = f'{_RUNS} in a script on standard input. Pass it as an argument: sh ./script "{{{{name}}}}"'
_IN_ARITHMETIC = f'{_RUNS} in the shell\'s arithmetic. Write [ "{{{{name}}}}" -gt 3 ], or expr "{{{{name}}}}" + 1'


class _Unsafe(Exception):
    pass


def require_safe(words: Sequence[str], field: str = "userMessage") -> None:
    """`words` are the parts of a command between its placeholders."""
    if words[1:] and (cause := _fault(_VALUE.join(words))):
        raise BadInput(f"{cause}.", field)


@lru_cache(maxsize=64)
def _fault(script: str) -> str | None:
    try:
        _Reader(script).code()
    except _Unsafe as error:
        return str(error)
    except RecursionError:
        return "The command nests too deep to check its placeholders. Put it in a file, and pass them as arguments"
    return None


class _Command:
    """The words of a simple command, without their quotes. `stdin` is the text that is sent to it."""

    def __init__(self, stdin: str = "") -> None:
        self.words: list[str] = []
        self.files: list[str] = []
        self.stdin = [stdin]

    def has_value(self) -> bool:
        return _has_value("".join((*self.words, *self.files, *self.stdin)))

    def is_open_test(self) -> bool:
        """Between `[[` and `]]`, && and || do not end the command."""
        return "[[" in self.words and "]]" not in self.words

    def check(self) -> None:
        before = ""
        for word, following in zip(self.words, [*self.words[1:], ""], strict=False):
            if _has_value(word) or _UNEXPANDED in word:
                _check_word(before, word, following)
            before += (re.sub(r"\s", "_", word) or "_") + " "
        stdin = "".join(self.stdin)
        if _has_value(stdin) and (re.match(_READS_A_SCRIPT, before) or re.match(_READS_A_PROGRAM, before)):
            raise _Unsafe(_ON_STANDARD_INPUT)
        if _UNEXPANDED in stdin and re.match(_READS_A_SCRIPT, before):
            _check_inner_script(stdin)
        elif _UNEXPANDED in stdin:
            raise _Unsafe(f"{_NOT_EXPANDED} in single quotes, or after <<'EOF'. Write <<EOF, with no quotes")
        for file in self.files:
            _check_word("", file, "")


def _has_value(text: str) -> bool:
    return _VALUE in text or _OUTPUT in text


def _check_word(before: str, word: str, following: str) -> None:
    if re.match(_JOINS_ITS_ARGUMENTS, before):
        raise _Unsafe(_IN_A_COMMAND_LINE)
    if re.search(_BEFORE_A_SCRIPT, before):
        if _has_value(word):
            raise _Unsafe(_IN_A_SCRIPT)
        _check_inner_script(word)
    elif _UNEXPANDED in word:
        fix = 'Use double quotes, "{{name}}", and pass it to a quoted script as an argument'
        raise _Unsafe(f"{_NOT_EXPANDED} in single quotes. {fix}")
    elif re.search(_BEFORE_A_PROGRAM, before):
        raise _Unsafe(_IN_A_PROGRAM)
    elif _VALUE in word and (
        re.match(_BEFORE_ARITHMETIC, before)
        or re.search(_INDEX_OR_OFFSET, word)
        or (re.fullmatch(_COMPARISON, following) and "[[" in before.split())
    ):
        raise _Unsafe(_IN_ARITHMETIC)


def _check_inner_script(script: str) -> None:
    """Check a quoted script for another shell, which inherits the variable and does expand it."""
    _Reader(script.replace(_UNEXPANDED, _VALUE)).code()


class _Reader:
    def __init__(self, script: str) -> None:
        self._script = script
        self._position = 0

    def _next(self, tokens: str, closer: str) -> re.Match[str] | None:
        """The next token, or None at the `closer` or the end of the script."""
        if found := re.compile(tokens).match(self._script, self._position):
            self._position = found.end()
        return found if found and found[0] != closer else None

    def code(self, closer: str = "") -> bool:
        """Check each command up to the `closer`. True if any of them was given a placeholder's value."""
        commands = [command := _Command()]
        word: str | None = None
        goes_to = command.words
        while found := self._next(_CODE_TOKEN, closer):
            token, kind = found[0], found.lastgroup
            if kind == "comment" or token == "\\\n":
                continue
            if not (token.isspace() or token == "<<<" or kind in ("separator", "redirection", "last_line")):
                word = (word or "") + self._part_of_word(found)
                continue
            if word is not None:
                goes_to.append(word)
                word, goes_to = None, command.words
            if kind == "last_line":
                command.stdin.append(self._document(found["last_line"], quoted=bool(found["quote"])))
            elif kind == "redirection" or token == "<<<":
                goes_to = command.files if kind else command.stdin
            elif kind == "separator" and (command.words or token != "\n") and not command.is_open_test():
                piped = token in ("|", "|&") and command.has_value()
                commands.append(command := _Command(_OUTPUT * piped))
                goes_to = command.words
        if word is not None:
            goes_to.append(word)
        for command in commands:
            command.check()
        return any(command.has_value() for command in commands)

    def _part_of_word(self, found: re.Match[str]) -> str:
        token = found[0]
        if found.lastgroup == "literal":
            return token.removeprefix("$")[1:-1].replace(_VALUE, _UNEXPANDED)
        if token == '"':
            return self.text('"')
        if token in (f"\\{_VALUE}", f"${_VALUE}"):
            raise _Unsafe(f"{_NOT_EXPANDED} right after {token[0]}. Write \\{token[0]} for that sign, or take it out")
        if found.lastgroup in ("arithmetic", "bare_arithmetic"):
            if _VALUE in self.text("]" if token == "$[" else ")"):
                raise _Unsafe(_IN_ARITHMETIC)
            return ""
        if token in _SUBSTITUTIONS:
            return _OUTPUT * self.code(_SUBSTITUTIONS[token])
        return token[-1]

    def text(self, closer: str = "") -> str:
        """Read the inside of double quotes, of a here-document, or of an arithmetic expression."""
        parts = []
        while found := self._next(_TEXT_TOKEN, closer):
            if found[0] == "(" and closer == ")":
                parts.append(self.text(")"))
            else:
                parts.append(found[0] if found[0] in '"(' else self._part_of_word(found))
        if re.search(_INDEX_OR_OFFSET, text := "".join(parts)) and not closer:
            raise _Unsafe(_IN_ARITHMETIC)
        return text

    def _document(self, last_line: str, *, quoted: bool) -> str:
        """Take a here-document, which starts on the next line, out of the script."""
        script = self._script
        start = re.compile(_LINE_END).search(script, self._position)
        assert start
        end = re.compile(rf"^\t*{re.escape(last_line)}$|\Z", re.MULTILINE).search(script, start.end())
        assert end
        self._script, body = script[: start.end()] + script[end.end() :], script[start.end() : end.start()]
        return body.replace(_VALUE, _UNEXPANDED) if quoted else _Reader(body).text()
