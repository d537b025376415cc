"""How `fixture` was written. It stands for the release that first wrote this layout, so it is never written again.

python -m tests.zero3.make_fixture
"""

import json

from tests.support.ranks import Pools
from tests.zero3.test_checkpoints import FIXTURE, _saving

if __name__ == "__main__":
    FIXTURE.mkdir()
    pools = Pools()
    _, after, _ = pools.run(2, _saving, "NPUMoE", 2, FIXTURE)[0]
    pools.close()
    for script in FIXTURE.glob("*.py"):  # DeepSpeed's own
        script.unlink()
    (FIXTURE / "expected.json").write_text(json.dumps(after) + "\n")
