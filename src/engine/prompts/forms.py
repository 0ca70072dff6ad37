"""A form is something in a conversation that a chat template may drop or refuse."""

from enum import Flag, auto


class Form(Flag):
    """probing.py has an example of each form, and fitting.py avoids those that a template lacks."""

    TOOLS = auto()
    TERSE_TOOLS = auto()  # a tool without a description or parameters
    CALLS = auto()
    RESULTS = auto()
    SYSTEM = auto()
    DEVELOPER = auto()
    SECOND_SYSTEM = auto()
    LATE_SYSTEM = auto()
    ONLY_SYSTEM_LATE = auto()
    SYSTEM_WITHOUT_FINAL_USER = auto()
    NO_USER = auto()
    REPLY_FIRST = auto()
    CALL_FIRST = auto()
    CALL_AFTER_SYSTEM = auto()
    SAME_ROLE_TWICE = auto()
    USER_AFTER_RESULT = auto()
    EMPTY_CONTENT = auto()
    NAME_OUTSIDE_ID = auto()  # a call whose id doesn't spell the function's name
    FOREIGN_ID = auto()
    NO_ID = auto()
    UNNAMED_RESULT = auto()
    PARALLEL_CALLS = auto()
    UNANSWERED_CALL = auto()
    UNANSWERED_EARLIER_CALL = auto()  # a later call has a result
    RESULT_WITHOUT_CALL = auto()
    RESULT_AFTER_TEXT = auto()
    RESULT_AFTER_OTHER_CALL = auto()
    RESULT_IN_ANOTHERS_PLACE = auto()  # only an id or a name would show that it isn't the result of a later call
    TEXT_WITH_CALL = auto()
    TEXT_WITH_EARLIER_CALL = auto()  # a call that a plain reply has since followed
    TEXT_WITH_REASONED_CALL = auto()
    TEXT_ARGUMENTS = auto()  # arguments that are not JSON, as in a call that was cut off
    OTHER_ARGUMENTS = auto()  # arguments that are JSON, but not an object
