"""Files: svmqp's own models (`models`), LIBSVM's and LIBLINEAR's, and data (`datasets`)."""

from svmqp.files.libsvm_model import read_libsvm_model
from svmqp.files.models.archive import load, save
from svmqp.files.opening import FileError

__all__ = ["FileError", "load", "read_libsvm_model", "save"]
