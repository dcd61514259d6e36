"""Quoting arguments, so that a printed command can be pasted and holds no control character."""

import os
import re
import shlex
import unicodedata
from itertools import groupby

JOINERS = "\N{ZERO WIDTH JOINER}\N{ZERO WIDTH NON-JOINER}"  # part of emoji and of Persian words
POWERSHELL_METACHARACTERS = "$`\u201c\u201d\u201e"  # it takes typographic quotes as quotes
WINDOWS_UNQUOTED_ARGUMENT = re.compile(r"[\w.:\\/-]+", re.ASCII)


def quote_posix(argument: str, encoding: str) -> str:
    """Return `argument` quoted for bash and zsh, on an output stream with `encoding`."""
    parts = []
    for is_literal, characters in groupby(argument, lambda char: _is_literal(char, encoding)):
        text = "".join(characters)
        if is_literal:
            parts.append(shlex.quote(text))
        else:
            escapes = "".join(f"\\{byte:03o}" for byte in os.fsencode(text))
            parts.append(f"$'{escapes}'")
    return "".join(parts)


def quote_windows(argument: str, encoding: str) -> str:
    """Return `argument` quoted for PowerShell, on an output stream with `encoding`.

    Unless a character needs an escape, the result also suits cmd.exe.
    """
    if WINDOWS_UNQUOTED_ARGUMENT.fullmatch(argument):
        return argument
    parts = []
    for char in argument:
        if char in POWERSHELL_METACHARACTERS or not _is_literal(char, encoding):
            code_units = memoryview(char.encode("utf-16-le", "surrogatepass")).cast("H")
            parts += [f"$([char]{code_unit:#x})" for code_unit in code_units]
        else:
            parts.append(char)
    return f'"{"".join(parts)}"'


def _is_literal(char: str, encoding: str) -> bool:
    """Return whether `char` can be printed as it is: `encoding` has it, and it controls nothing."""
    is_inert = char.isprintable() or unicodedata.category(char) == "Zs" or char in JOINERS
    return is_inert and bool(char.encode(encoding, "ignore"))
