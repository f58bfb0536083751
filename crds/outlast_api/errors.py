"""The errors that a user sees as a message, with no traceback."""


class OutlastError(Exception):
    """Something that Outlast foresaw and can explain."""


class InputError(OutlastError):
    """A spec, data file or output is wrong, and trying again will not help.

    The message is shown as it is, so it names the field, or the file and line, and the fix.
    """
