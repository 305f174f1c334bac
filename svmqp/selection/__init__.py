"""Model selection: paths, searches and leave-one-out, each solve starting from an earlier one."""

from svmqp.selection.grid_search import Search, search
from svmqp.selection.left_out import LeaveOneOut, leave_one_out
from svmqp.selection.paths import Path, path

__all__ = ["LeaveOneOut", "Path", "Search", "leave_one_out", "path", "search"]
