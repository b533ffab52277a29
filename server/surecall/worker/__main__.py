"""The process of a supervised worker. Its one argument is a `WorkerConfig` as JSON."""

import sys

import msgspec

from surecall.core.errors import SetupError
from surecall.worker.config import WorkerConfig
from surecall.worker.launcher import run_worker

try:
    run_worker(msgspec.json.decode(sys.argv[1], type=WorkerConfig))
except SetupError as error:
    sys.exit(str(error))
