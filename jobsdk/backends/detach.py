"""Start a command and leave it: `python detach.py PID_FILE FD,FD COMMAND...`.

A new session takes the command out of the terminal's reach. This go-between then exits, so the
command is not a descendant either, which is what notebook servers kill with a kernel.
"""

import subprocess
import sys
from pathlib import Path

if __name__ == "__main__":
    pid_file, descriptors, *command = sys.argv[1:]
    kept = [int(descriptor) for descriptor in descriptors.split(",")]
    child = subprocess.Popen(command, start_new_session=True, pass_fds=kept)
    Path(pid_file).write_text(str(child.pid))
