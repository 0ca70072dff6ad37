"""The formulas by which each job format derives the values in a job's file.

A stored job resumes only if those values come out the same again, so no formula here may change. For that reason this
package calls no live code, even where it repeats some: the engine's defaults and its schema and tool rewrites are free
to change. To derive a value differently, or to divide an input into other rows, add a format.
"""

from .format_1 import Format1
from .format_2 import Format2
from .format_3 import Format3
from .format_4 import Format4
from .format_5 import Format5

CURRENT_FORMAT = Format5()  # new jobs are written in this one
JOB_FORMATS = {each.version: each for each in (Format1(), Format2(), Format3(), Format4(), CURRENT_FORMAT)}
