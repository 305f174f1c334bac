"""Shim for `svmqp.problems.general_form.ownership`."""

from svmqp.problems.general_form.ownership import SHARED as SHARED
from svmqp.problems.general_form.ownership import UNREACHED as UNREACHED
from svmqp.problems.general_form.ownership import Ownership as Ownership
from svmqp.problems.general_form.ownership import ownership as ownership
