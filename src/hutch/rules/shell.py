"""Finds the simple commands in a shell command line, wherever they are nested."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Iterator
from itertools import pairwise

MAX_DEPTH = 16

Words = list[str]

_TOKEN = re.compile(
    r"""(?P<blank>[ \t]+|\\\n)
      | (?P<heredoc><<(?!<)-?[ \t]*(?P<quote>['"\\]?)(?P<end>[\w.-]+)['"]?)
      | (?P<nested>[$<>]\(|`)
      | (?P<redirect>&>>?|[<>]+[&|]?)
      | (?P<break>[;&|()\n])
      | '(?P<single>[^']*)'?
      | \\(?P<escaped>.?)
      | (?P<double>")
      | (?P<plain>[^\s;&|()<>'"\\`$]+|.)""",
    re.VERBOSE | re.DOTALL,
)
_QUOTED = re.compile(r"""(?P<nested>\$\(|`)|\\(?P<escaped>["\\$`])|(?P<plain>[^"\\$`]+|.)""", re.DOTALL)
_KEYWORDS = {
    "!",
    "{",
    "}",
    "if",
    "then",
    "elif",
    "else",
    "fi",
    "while",
    "until",
    "do",
    "done",
    "esac",
    "time",
}
_SHELLS = {"sh", "bash", "dash", "zsh", "su"}
_WRAPPERS = {"sudo", "doas", "env", "command", "builtin", "exec", "nohup", "nice", "timeout", "xargs"}
_WRAPPERS |= {"setsid", "stdbuf", "watch", "find"}


class TooDeep(ValueError):
    """The command is nested further than anyone writes one."""


def commands(line: str, depth: int = 0) -> list[Words]:
    """Each simple command, as its words with the quotes removed."""
    scanner = _Scanner(line)
    scanner.scan("", depth)
    return scanner.found


def readings(words: Words, depth: int = 0) -> Iterator[Words]:
    """The command as written, and as it may really run: less its assignments, its wrappers and its path."""
    yield words
    start = next((n for n, word in enumerate(words) if not re.match(r"\w+=|\d*[<>&]", word)), len(words))
    starts = [start]
    if start < len(words) and posixpath.basename(words[start]) in _WRAPPERS:
        # A wrapper's own options cannot be told from the command that it runs, so any word may start it.
        starts += range(start + 1, min(len(words), start + 16))
    for at in starts:
        if at >= len(words):
            break
        program, arguments = posixpath.basename(words[at]), words[at + 1 :]
        yield [program, *arguments]
        scripts = [" ".join(arguments)] if program == "eval" else []
        if program in _SHELLS:
            scripts = [b for a, b in pairwise(arguments) if re.fullmatch(r"-\w*c", a)]
        for script in scripts:
            for inner in commands(script, depth + 1):
                yield from readings(inner, depth + 1)


class _Scanner:
    def __init__(self, text: str) -> None:
        self._text = text
        self._at = 0
        self.found: list[Words] = []

    def scan(self, closer: str, depth: int) -> None:
        """Read commands up to `closer`, or to the end."""
        if depth > MAX_DEPTH:
            raise TooDeep
        words: Words = []
        word: list[str] = []
        heredocs: list[tuple[str, bool]] = []
        line_start, open_groups = len(self.found), 0

        def end_word() -> None:
            if word and (words or "".join(word) not in _KEYWORDS):
                words.append("".join(word))
            word.clear()

        def end_command() -> None:
            end_word()
            if words:
                self.found.append(words.copy())
            words.clear()

        while token := _TOKEN.match(self._text, self._at):
            self._at, kind, text = token.end(), token.lastgroup, token[0]
            if text == closer and not (text == ")" and open_groups):
                break
            if kind == "plain" and text.startswith("#") and not word:
                self._at = _line_end(self._text, self._at)
            elif kind == "blank":
                if text != "\\\n":
                    end_word()
            elif kind == "heredoc":
                end_word()
                heredocs.append((token["end"], bool(token["quote"])))
            elif kind == "nested":
                word.append(self._nested(text, depth))
            elif kind == "double":
                word.append(self._quoted('"', depth))
            elif kind == "redirect":
                if not "".join(word).isdigit():
                    end_word()
                word.append(text)
            elif kind == "break":
                end_command()
                open_groups = max(0, open_groups + (text == "(") - (text == ")"))
                if text == "\n":
                    while heredocs:
                        self._heredoc(*heredocs.pop(0), self.found[line_start:], depth)
                    line_start = len(self.found)
            else:
                word.append(token[kind or 0])
        end_command()

    def _nested(self, opener: str, depth: int) -> str:
        self.scan("`" if opener == "`" else ")", depth + 1)
        return "$(…)"

    def _quoted(self, closer: str, depth: int) -> str:
        parts = []
        while token := _QUOTED.match(self._text, self._at):
            self._at = token.end()
            if token[0] == closer:
                break
            parts.append(self._nested(token[0], depth) if token["nested"] else token[token.lastgroup or 0])
        return "".join(parts)

    def _heredoc(self, end: str, literal: bool, line: list[Words], depth: int) -> None:
        """Its body is data, but for its substitutions, unless a shell reads it."""
        last = re.compile(rf"^\t*{re.escape(end)}$", re.MULTILINE).search(self._text, self._at)
        if not last:  # a shift in arithmetic, most likely, so what follows is still commands
            return
        body, self._at = _Scanner(self._text[self._at : last.start()]), last.end()
        if any(posixpath.basename(word) in _SHELLS for words in line for word in words[:2]):
            body.scan("", depth + 1)
        elif not literal:
            body._quoted("", depth)
        self.found += body.found


def _line_end(text: str, start: int) -> int:
    end = text.find("\n", start)
    return len(text) if end < 0 else end
