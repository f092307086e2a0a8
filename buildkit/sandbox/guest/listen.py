"""Open ports in a build's own network namespace, hand them to buildkit, and start a command.

Usage: listen.py DESCRIPTOR PORT,PORT,... COMMAND...
"""

import array
import os
import signal
import socket
import sys

if __name__ == "__main__":
    descriptor, ports, *command = sys.argv[1:]
    with socket.socket(fileno=int(descriptor)) as channel:
        for port in ports.split(","):
            with socket.socket() as listener:
                listener.bind(("127.0.0.1", int(port)))
                listener.listen(socket.SOMAXCONN)
                handle = array.array("i", [listener.fileno()])
                channel.sendmsg([b"."], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, handle)])
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and so would the command
        signal.signal(number, signal.SIG_DFL)
    os.execvp(command[0], command)
