"""Finds which patches would apply here, by turning the plugin on and importing what a job would."""

import importlib
import importlib.util
import os
import warnings

from tuned_kernels import session, settings
from tuned_kernels.cli import dry_run
from tuned_kernels.reporting.journal import summarize

# A framework's patches are registered when these are imported. One model stands for Transformers' hundreds.
_FRAMEWORKS = (
    "transformers.hf_argparser",
    "transformers.models.llama.modeling_llama",
    "accelerate.commands.config",
    "megatron.core",
    "megatron.training",
    "fla.modules",
    "mindspeed.ops.triton.l2norm",
    "mindspeed.lite.ops.triton.l2norm",
)


def outlooks() -> list[tuple[str, str]]:
    """List each patch with what would become of it, and then each framework that cannot be imported, with why."""
    if settings.switch(os.environ) is False:
        return [("patches", "none would apply: TUNED_KERNELS=0 keeps the plugin off")]
    with dry_run.plugin_on():
        failures = dict(filter(None, map(_try_import, _FRAMEWORKS)))
        pending = [patch for patch in session.report().patches if patch["state"] == "pending"]
        blocked = {patch["name"]: _try_import(patch["target"].partition(":")[0]) for patch in pending}
        patches = session.report().patches
    rows = []
    for patch in patches:
        reason = " ".join(blocked.get(patch["name"]) or [patch["reason"]])
        rows.append((patch["name"], "would apply" if patch["state"] == "applied" else f"would not apply: {reason}"))
    return [*sorted(rows), *failures.items()]


def _try_import(module: str) -> tuple[str, str] | None:
    """If the import fails, return the name of the module or its package, and what is wrong with it."""
    package = module.partition(".")[0]
    try:
        if importlib.util.find_spec(package) is None:
            return package, "is not installed"
        with warnings.catch_warnings(action="ignore"):  # of the frameworks' own optional parts
            importlib.import_module(module)
    except Exception as error:
        return module, f"cannot be imported: {summarize(error)}"
    return None
