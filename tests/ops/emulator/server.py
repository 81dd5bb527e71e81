"""The process behind `Emulator`: reads jobs from stdin and writes their outcomes to stdout."""

import os
import pickle
import sys
import tempfile
import traceback

import torch

from tests.ops.emulator.gpu import Gpu


def run_job(library, function, args, kwargs):
    try:
        return "returned", function(Gpu(library), *args, **kwargs)
    except Exception as error:
        error.add_note(traceback.format_exc())
        return "raised", error


def run_in_child(job):
    with tempfile.TemporaryFile() as result, tempfile.TemporaryFile() as errors:
        if (child := os.fork()) == 0:
            try:
                os.dup2(errors.fileno(), 2)
                result.write(pickle.dumps(run_job(*job)))
                result.flush()
                os._exit(0)
            finally:
                os._exit(1)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        result.seek(0)
        errors.seek(0)
        if status == 0:
            return result.read()
        return pickle.dumps(("died", f"status {status}\n{errors.read().decode(errors='replace')}"))


def main():
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    torch.testing.assert_close(torch.ones(1), torch.ones(1))  # its lazy imports, once for all jobs
    while sys.stdin.buffer.peek(1):
        replies.write(run_in_child(pickle.load(sys.stdin.buffer)))
        replies.flush()
    os._exit(0)


if __name__ == "__main__":
    main()
