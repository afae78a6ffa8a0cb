"""Uses Unix sockets as programs do, against the test's own mocks: one named, and two others."""
import _socket as net, _thread, ctypes, errno, os, resource

libc = ctypes.CDLL(None, use_errno=True)
NAMED = os.environ["HOME"] + "/named.sock"


def unix(kind=net.SOCK_STREAM):
    return net.socket(net.AF_UNIX, kind)


def fails(code, action):
    try:
        action()
    except OSError as error:
        assert error.errno == code, error
    else:
        raise AssertionError("it worked")


def ask(path=NAMED):
    client = unix()
    client.connect(path)
    assert client.recv(9) == b"named"
    return client


# By any path, several at once, and with the flags that they had.
os.symlink(NAMED, "link")
held = [ask(), ask("../named.sock"), ask("link")]
assert len({client.fileno() for client in held}) == 3
assert os.get_blocking(held[0].fileno()) and not os.get_inheritable(held[0].fileno())
eager = unix(net.SOCK_STREAM | net.SOCK_NONBLOCK)
os.set_inheritable(eager.fileno(), True)
eager.connect(NAMED)
assert not os.get_blocking(eager.fileno()) and os.get_inheritable(eager.fileno())

# From a thread, and from a program that guards its memory.
done = _thread.allocate_lock()
done.acquire()
_thread.start_new_thread(lambda: (ask(), done.release()), ())
assert done.acquire(timeout=60)
PR_SET_DUMPABLE = 4
libc.prctl(PR_SET_DUMPABLE, 0, 0, 0, 0)
ask()

for other in ["other.sock", "\0other"]:
    fails(errno.EACCES, lambda: unix().connect(other))
    # Under another number the kernel sees the call, and finds a socket that is connected.
    first = unix()
    fails(errno.EISCONN, lambda: net.socket(fileno=os.dup(first.fileno())).connect(other))
fails(errno.ENOENT, lambda: unix().connect("missing.sock"))
fails(errno.EAFNOSUPPORT, lambda: unix(net.SOCK_DGRAM))
fails(errno.EAFNOSUPPORT, lambda: unix().bind("own.sock"))
SECCOMP, SET_FILTER, NEW_LISTENER = 317, 1, 8
assert libc.syscall(SECCOMP, SET_FILTER, NEW_LISTENER, None) < 0 and ctypes.get_errno() == errno.EPERM


# TCP is as ever under those numbers, and keeps them.
def tcp(number):
    plain = net.socket()
    return net.socket(fileno=os.dup2(plain.fileno(), number))


server, client = (tcp(spent.detach()) for spent in [unix(), unix()])
server.bind(("127.0.0.1", 0))
server.listen()
client.connect(server.getsockname())
ask()
assert client.getpeername() == server.getsockname()

resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
fails(errno.EMFILE, unix)
print("all as expected")
