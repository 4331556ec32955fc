"""What the plugin writes to a real SGLang server's log."""

import re

from engines import ON_GPU, prompts
from models import make_model
from servers import status
from sglang_servers import MARKS, MPK, generate, serve

pytestmark = MARKS
ON_CPU = "No GPU: the reference executor shows correctness, not speed."


def test_a_normal_start_prints_no_harmless_warning(tmp_path_factory, capfd):
    """SGLang's lines do not name their level, so the server is told to log only warnings."""
    flags = f"{MPK} --log-level warning --max-running-requests 2"
    with serve(make_model("llama"), tmp_path_factory.mktemp("quiet"), flags) as server:
        generate(server, prompts(5), 3)
        assert status(server)["tokens"]
        log = "".join(capfd.readouterr())
    ours = [x for x in log.splitlines() if re.search("mpk|megakernel|reference executor", x, re.I)]
    warnings = [x.rpartition("] ")[2] for x in ours if "/v1/mpk/status" not in x]
    assert warnings == ([] if ON_GPU else [ON_CPU])
