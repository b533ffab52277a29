"""Environment variables and option values that the frontend and the worker share."""

from enum import StrEnum

SECRET_VARIABLE = "SURECALL_WORKER_SECRET"
SIMULATED_GPU_VARIABLE = "SURECALL_SIMULATED_GPU"


class JumpForward(StrEnum):
    AUTO = "auto"
    ON = "on"
    OFF = "off"


class Speculation(StrEnum):
    AUTO = "auto"
    LOOKUP = "lookup"
    OFF = "off"
