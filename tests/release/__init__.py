"""These tests hold what release 0.1.0 promised: its programs keep working, and what it stored opens whole.

They use only the public surface, so they pass against that release too: put its `src` on PYTHONPATH to see.
`project/` is a user's cases and kernels. `recorded/` is what the release printed and stored for that project, as
`record.py` captured it. Never edit either folder to make a test pass: the recorded run is keyed on the kernels' bytes.
"""

import pytest

pytest.register_assert_rewrite("release.growth")
