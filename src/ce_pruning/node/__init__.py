"""The `cloud`, `edge` and `uav` nodes.

Services respond immediately and worker threads do the waiting, so that no call can deadlock.
"""

import os

# OpenMP reads this when torch is imported. On a busy drone, spin-waiting threads delay each other.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
