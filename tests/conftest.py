"""Keeps every test off the network and out of the user's home, and seeds Hypothesis."""

import atexit
import os
import shutil
import signal
import tempfile
from pathlib import Path

from hypothesis import HealthCheck, Phase, settings

# A shell's background job ignores Ctrl-C, and so would each process that a test starts.
signal.signal(signal.SIGINT, signal.default_int_handler)

_home = Path(tempfile.mkdtemp(prefix="fedet-home-"))
atexit.register(shutil.rmtree, _home, ignore_errors=True)
# Without this file Ray asks cloud metadata addresses where it runs, even with usage stats off.
(_home / "ray_bootstrap_config.yaml").write_text("{}\n")
os.environ.setdefault("HF_HOME", str(Path.home() / ".cache" / "huggingface"))
os.environ.setdefault("UV_CACHE_DIR", str(Path.home() / ".cache" / "uv"))
os.environ.update(
    HOME=str(_home),
    XDG_STATE_HOME=str(_home / "state"),
    FLWR_HOME=str(_home / "flwr"),
    FLWR_TELEMETRY_ENABLED="0",
    FLWR_DISABLE_UPDATE_CHECK="1",
    FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION="1",
    RAY_USAGE_STATS_ENABLED="0",
    RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
    HF_HUB_DISABLE_TELEMETRY="1",
    OMP_NUM_THREADS="1",
)

settings.register_profile(
    "fedet",
    derandomize=True,
    database=None,
    deadline=None,
    phases=[Phase.explicit, Phase.generate],
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("fedet")
