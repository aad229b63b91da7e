"""The steps of a rank in a test of the freeze."""

import tuned_kernels as tk
from helpers import limit_candidates, randn, rig_timings
from tuned_kernels.state import current
from tuned_kernels.tuning import families


def start(join, favourite, **settings):
    limit_candidates()
    rig_timings(favourite)
    tk.enable(**{"table": "none", **settings})
    join()


def meet(width=64):
    tk.ops.rms_norm(randn(2, width, grad=False))


def outcome():
    """The report, with each key's place among its candidates."""
    places = [
        slot.config and families.candidates(slot.key, slot.device).index(slot.config)
        for slot in current().tuner.slots.values()
    ]
    return tk.report().to_dict() | {"places": places}
