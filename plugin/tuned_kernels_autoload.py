"""What torch calls at the end of its own import, in every process: the way in for a script that nobody edits."""

import os
import sys


def autoload() -> None:
    variable = os.environ.get("TUNED_KERNELS")
    if variable == "0" or not (variable or "--use-tuned-kernels" in sys.argv):
        return
    from tuned_kernels import settings

    try:
        switch = settings.switch(os.environ)
        if switch or (switch is None and settings.SWITCH_FLAG in sys.argv):
            from tuned_kernels import session

            session.enable_with_flags(settings.flags_in(sys.argv))
    except settings.SettingsError as error:
        # Torch would bury any other exception under advice to switch its autoload off.
        raise SystemExit(f"tuned-kernels: {error}") from None
