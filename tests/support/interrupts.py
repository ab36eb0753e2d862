"""Ctrl-C at a chosen moment."""

import itertools
import sys


def interrupted(call, moment):
    """Raise at a moment when Python handles signals. False if the call ends before that."""
    moments = itertools.count()

    def hook(frame, event, argument):
        if event in ("call", "c_return") and next(moments) == moment:
            raise KeyboardInterrupt

    try:
        sys.setprofile(hook)
        call()
    except KeyboardInterrupt as error:
        return error  # whose traceback keeps unfinished generators alive, as a user's would
    finally:
        sys.setprofile(None)
    return next(moments) > moment  # an exception in a generator's clean-up is ignored
