"""On PYTHONPATH for the processes that the tests start. Most of their time goes into starting and ending."""

import atexit
import gc
import json
import os
import sys
import types

gc.set_threshold(100_000)  # These imports make many objects, and little garbage.
atexit.register(gc.freeze)  # skips the last garbage collection

# `import deepspeed` asks py-cpuinfo, which spins for a second to measure the clock. The suite has asked it once.
if answer := os.environ.get("DS_MOE_NPU_TEST_CPU_INFO"):
    sys.modules["cpuinfo"] = cpuinfo = types.ModuleType("cpuinfo")
    cpuinfo.get_cpu_info = lambda: json.loads(answer)
