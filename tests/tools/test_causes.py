"""A failing test's report names what went wrong in another process."""

from causes import causes_in

LOG = """\
INFO 01-02 03:04:05 [core.py:1] Errors are not expected here
(Worker_TP0 pid=7) ERROR 01-02 03:04:05 [executor.py:9] Traceback (most recent call last):
(Worker_TP1 pid=8) ERROR 01-02 03:04:05 [executor.py:9] Traceback (most recent call last):
(Worker_TP0 pid=7) ERROR 01-02 03:04:05 [executor.py:9]   File "a.py", line 1, in load
(Worker_TP1 pid=8) ERROR 01-02 03:04:05 [executor.py:9]   File "b.py", line 2, in load
\x1b[0;36m(Worker_TP0 pid=7)\x1b[0;0m ERROR 01-02 03:04:05 [executor.py:9] torch.OutOfMemoryError: full
(Worker_TP1 pid=8) ERROR 01-02 03:04:05 [executor.py:9] torch.OutOfMemoryError: full
Traceback (most recent call last):
  File "c.py", line 3, in wait
Exception: a worker failed
"""  # noqa: E501


def test_each_distinct_error_comes_once_with_its_own_frames():
    first, second = (cause.splitlines()[1:] for cause in causes_in(LOG))
    assert first == ['  File "a.py", line 1, in load', "torch.OutOfMemoryError: full"]
    assert second == ['  File "c.py", line 3, in wait', "Exception: a worker failed"]
