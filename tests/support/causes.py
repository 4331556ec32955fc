"""Finds why an engine, a worker or a command failed, in what it printed.

The test itself sees only that a process has gone, and the cause is buried in a long log.
"""

import re

MOST_CAUSES, LINES_A_CAUSE = 3, 13
# vLLM starts each line with the process and the logger, as in "(Worker pid=7) ERROR ... [x.py:1] ".
_PREFIX = re.compile(r"(?:\[rank\d+\]: ?)?(\(\w[^()]*pid=\d+\) )?(?:[A-Z]+ [-\d :]+\[\S+\] ?)?")
_COLOUR = re.compile(r"\x1b\[[\d;]*m")
_RAISED = re.compile(r"[\w.]*(Error|Exception)\b(:|$)")


def causes_in(log):
    """Returns the first distinct exceptions, each after the innermost frames of its traceback."""
    causes, lines_by_process = {}, {}
    for line in _COLOUR.sub("", log).splitlines():
        prefix = _PREFIX.match(line)
        lines, text = lines_by_process.setdefault(prefix[1], []), line[prefix.end() :]
        if text.startswith("Traceback"):
            lines.clear()
        lines.append(text)
        if _RAISED.match(text):
            causes.setdefault(text, "\n".join(lines[-LINES_A_CAUSE:]))
    return list(causes.values())[:MOST_CAUSES]
