"""`gpulore run` under a real interactive shell on a terminal, and as another user on the service's socket."""

import json
import os
import pty
import select
import shutil
import subprocess

from harness import BINARY, eventually

NOBODY = 65534
TRAINER = """
import signal, sys
count = 0
def interrupted(*_):
    global count
    count += 1
signal.signal(signal.SIGINT, interrupted)
print("on a terminal:", sys.stdin.isatty() and sys.stdout.isatty(), flush=True)
for line in sys.stdin:
    print("read", line.strip(), "after", count, "interrupts", flush=True)
sys.exit(5)
"""
# No shell script, since dash loses an interrupt that comes just before its exec.
SLEEPER = """
import signal, sys, time
signal.signal(signal.SIGINT, signal.SIG_DFL)
print("round", sys.argv[1], flush=True)
time.sleep(60)
"""


class Terminal:
    def __init__(self, descriptor):
        self.descriptor, self.unread = descriptor, ""

    def type(self, keys, then):
        """Types, and waits for that text."""
        os.write(self.descriptor, keys.encode())
        while then not in self.unread:
            assert select.select([self.descriptor], [], [], 30)[0], f"{then!r} is not in {self.unread!r}"
            self.unread += os.read(self.descriptor, 4096).decode(errors="replace")
        self.unread = self.unread.split(then, 1)[1]


def test_ctrl_c_ctrl_z_bg_and_fg_are_as_without_gpulore(node):
    (node.dir / "train.py").write_text(TRAINER)
    (node.dir / "sleep.py").write_text(SLEEPER)
    ours, theirs = pty.openpty()
    streams = {"stdin": theirs, "stdout": theirs, "stderr": theirs}
    command = ["setsid", "--ctty", "bash", "--norc", "--noediting", "-b", "-i"]
    shell = subprocess.Popen(command, env={**node.env, "PS1": "ready> "}, cwd=node.dir, **streams)
    terminal = Terminal(ours)
    try:
        terminal.type(f"{BINARY} run python3 train.py\n", then="on a terminal: True")
        terminal.type("\x03", then="^C")
        terminal.type("one\n", then="read one after")
        terminal.type("\x1a", then="Stopped")
        # In the background its read stops it again.
        terminal.type("bg\n", then="Stopped")
        terminal.type("fg\n", then="train.py")
        terminal.type("two\n", then="read two after 1 interrupts")
        terminal.type("\x04", then="run:train.py: failed")
        terminal.type("echo status $?\n", then="status 5")
        # A shell leaves a loop only if its child has died of the signal.
        terminal.type(f"for n in 1 2; do {BINARY} run python3 sleep.py $n; done\n", then="round 1")
        terminal.type("\x03", then="ready> ")
        terminal.type("echo status $? after $n\n", then="status 130 after 1")
    finally:
        shell.kill()
        shell.wait()
        os.close(ours)
        os.close(theirs)


def test_a_member_of_the_sockets_group_labels_their_own_processes_and_last_means_theirs(node):
    socket, binary = node.dir / "run/gpulore.sock", shutil.copy(BINARY, node.dir)
    node.dir.chmod(0o755)
    node.use_real_processes()
    node.serve("--socket", socket)
    as_nobody = {"user": NOBODY, "group": os.getegid(), "extra_groups": [], "env": {"HOME": "/nonexistent"}}
    command = [binary, "run", "--socket", socket, "--label", "mine", "sh", "-c", "echo $$; cat"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, **as_nobody) as run:
        roots = node.spawn("sleep", "60").pid
        node.drive({"gpu0.compute": f"{int(run.stdout.readline())}:900 {roots}:500"})
        eventually(
            lambda: [row["job_id"] for row in node.ask("processes")["processes"]] == ["run:mine", f"pid:{roots}"]
        )
    subprocess.run([binary, "run", "--socket", socket, "true"], env=node.env, check=True)
    last = subprocess.run([binary, "job", "--socket", socket, "--json"], capture_output=True, check=True, **as_nobody)
    report = json.loads(last.stdout)
    assert (report["job_id"], report["user"], report["outcome"]) == ("run:mine", "nobody", "succeeded")
