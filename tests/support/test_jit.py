import os
import subprocess
import sys

KERNEL_SCRIPT = """
from ctxviolence.support.jit import jit_kernel
def double_value(value):
    return 2 * value
assert jit_kernel(double_value)(2) == 4
"""


def test_each_cpu_type_has_a_separate_cache(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(KERNEL_SCRIPT)
    index_file_counts = []
    for cpu_override in ({}, {}, {"NUMBA_CPU_NAME": "generic"}):
        env = os.environ | {"CTXVIOLENCE_CACHE": str(tmp_path)} | cpu_override
        subprocess.run([sys.executable, script], env=env, check=True)
        index_file_counts.append(len(list(tmp_path.glob("kernels/**/*.nbi"))))
    assert index_file_counts == [1, 1, 2]
