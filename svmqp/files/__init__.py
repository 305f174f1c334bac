"""Model files, and the readers of data files."""

from svmqp.files.libsvm_model import read_libsvm_model
from svmqp.files.models import load, save
from svmqp.files.streams import FileError

__all__ = ["FileError", "load", "read_libsvm_model", "save"]
